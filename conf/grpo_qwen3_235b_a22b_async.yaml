# GRPO on Qwen3-235B-A22B, with 32 nodes that train and 32 that sample one step ahead of them.
# Launch it on Ray. Under torchrun, the trainer and the servers would each get half of every node.
extends: grpo_qwen3_235b_a22b.yaml
rollout:
  bucket_mb: 1024  # Every bucket of the whole model is a request to each server.
  start_minutes: 60  # Each server reads 470 GB.
cluster: {colocate: false}
