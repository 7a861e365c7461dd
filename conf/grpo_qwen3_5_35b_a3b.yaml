# GRPO on Qwen3.5-35B-A3B's text model, with routing replay, for four nodes of eight 80 GB GPUs.
extends: grpo_qwen3_30b_a3b.yaml
model:
  path: Qwen/Qwen3.5-35B-A3B
train: {routing_replay: true}
run: {rollout_format: parquet}
