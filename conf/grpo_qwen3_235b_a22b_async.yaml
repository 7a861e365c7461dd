# GRPO on Qwen3-235B-A22B, with 32 nodes that train and 32 that sample one step ahead of them.
extends: grpo_qwen3_235b_a22b.yaml
rollout:
  bucket_mb: 1024  # On separate GPUs, every bucket is a request to each server.
cluster: {colocate: false}
