# GRPO on GLM-4.7-Flash, with routing replay, for four nodes of eight 80 GB GPUs.
extends: grpo_qwen3_30b_a3b.yaml
model:
  path: zai-org/GLM-4.7-Flash
train: {routing_replay: true}
run: {rollout_format: parquet}
