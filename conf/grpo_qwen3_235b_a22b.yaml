# GRPO on Qwen3-235B-A22B for 64 nodes of eight 80 GB GPUs, which the trainer and the servers share.
extends: grpo_qwen3_30b_a3b.yaml
model:
  path: Qwen/Qwen3-235B-A22B
rollout:
  tp: 16  # On one node the weights would leave almost no KV cache.
  ep: 16
  attention_dp: 4  # An attention rank then has one GPU for each key-value head, so no cache is held twice.
  prompts: 1280
  max_new_tokens: 30720
  max_staleness: 1  # A step does not wait for its longest responses, which go on after the update.
  concurrency: 256  # About as many rows as a KV cache holds. The other prompts wait for the first free server.
train:
  minibatch_rows: 2560
parallel: {tp: 4, pp: 8, cp: 2, ep: 8}
cluster: {nodes: 64}
run: {rollout_format: parquet}
