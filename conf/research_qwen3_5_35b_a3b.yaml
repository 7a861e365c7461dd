# The research agent on Qwen3.5-35B-A3B's text model, with routing replay, for four nodes of eight 80 GB GPUs.
extends: deep_research_search_judge.yaml
model:
  path: Qwen/Qwen3.5-35B-A3B
rollout:
  tp: 2
  prompts: 64
  samples: 8
  bucket_mb: 512
train: {routing_replay: true}
parallel: {tp: 2, pp: 2, cp: 2, ep: 8}
cluster: {nodes: 4}
run: {rollout_format: parquet}
