# GRPO on Qwen3-30B-A3B for four nodes of eight 80 GB GPUs. `megarl data prepare rise-deepmath` builds the files.
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train: ${oc.env:DATA_DIR,data/rise-deepmath}/train.parquet
  eval: ${oc.env:DATA_DIR,data/rise-deepmath}/test.parquet
  max_prompt_tokens: 2048
algorithm:
  clip_high: 0.28
  dual_clip: 3.0
  aggregation: token-mean
  correction: token_truncate  # The servers and the trainer round differently.
rollout:
  tp: 2
  prompts: 256
  samples: 8
  max_new_tokens: 14336
  bucket_mb: 512
train:
  minibatch_rows: 1024
  max_tokens: 16384
  recompute: full
  routing_replay: auto  # On, except in a replay of rollouts that were saved without routes.
parallel: {tp: 2, pp: 2, ep: 8}
cluster: {nodes: 4}
eval: {every: 20}
run: {epochs: 3, save_every: 20}
