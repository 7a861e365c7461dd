# ACPO on Qwen3.5-27B's text model for four nodes of eight 80 GB GPUs.
# `megarl data prepare rise-deepmath` builds the files.
model:
  path: Qwen/Qwen3.5-27B
data:
  train: ${oc.env:DATA_DIR,data/rise-deepmath}/train.parquet
  eval: ${oc.env:DATA_DIR,data/rise-deepmath}/test.parquet
  max_prompt_tokens: 2048
algorithm:
  name: acpo
  aggregation: seq-mean-token-mean
  correction: token_truncate  # The servers and the trainer round differently.
rollout:
  tp: 4
  prompts: 256
  samples: 8
  max_new_tokens: 14336
  bucket_mb: 512
train:
  minibatch_rows: 256
  max_tokens: 32768
  recompute: full
parallel: {tp: 4, pp: 2}
cluster: {nodes: 4}
eval: {every: 20}
run: {epochs: 3, save_every: 20}
