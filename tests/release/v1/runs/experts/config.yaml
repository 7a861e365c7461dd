# megarl run folder, format version 1
model:
  path: models/experts
  dtype: auto
  layers: auto
  attention: auto
fp8:
  recipe: null
  format: e4m3
  first_layers_bf16: 0
  last_layers_bf16: 0
  rollout: false
  rollout_skip: null
data:
  train: null
  eval: null
  prompt_key: null
  answer_key: null
  template: '{prompt}'
  chat: false
  system: null
  max_prompt_tokens: null
  overlong: drop
  qwen3_thinking: true
  drop_last: false
  shuffle: true
algorithm:
  name: acpo
  objective: acpo
  advantage: group
  std: sample
  std_epsilon: 1.0e-06
  clip_low: 0.2
  clip_high: 0.3
  clip_schedule: constant
  dual_clip: 3.0
  log_ratio_clamp: 20.0
  aggregation: seq-mean-token-mean
  horizon: null
  entropy_coef: 0.0
  kl_coef: 0.0
  kl_estimator: low_var_kl
  old_logprobs: trainer
  correction: auto
  correction_cap: 2.0
  acpo_alpha: 3.0
  acpo_base: 0.2
  acpo_min: 0.0
  acpo_max: 3.0
  acpo_bins: 5
  acpo_scope: 8
  cispo_low: 1.0
  cispo_high: 0.45
  ar_alpha: 0.3
  ar_tau: 0.7
  ar_negative_weight: 1.0
  lopti_threshold: 0.5
  entropy_ratio: 0.2
  gamma: 1.0
  lam: 1.0
  kl_reward: 0.0
  kwargs: {}
critic:
  lr: 9.0e-06
  minibatch_rows: null
  clip: 0.5
  loss_scale: 0.5
rise:
  critique: true
  critiques: 8
  template: 0
  chat: true
  ratings:
  - - 1.0
    - 1.0
  - - -0.5
    - -0.5
  - - 0.0
    - -0.5
  - - -1.0
    - -1.0
  reward_path: null
  reward_function: ver_reward_func
  reward_kwargs: {}
  min_characters: 0
rollout:
  engine: auto
  prompts: 3
  samples: 3
  max_new_tokens: 6
  ignore_eos: false
  temperature: 1.0
  top_p: 1.0
  top_k: null
  deterministic: auto
  max_staleness: 0
  environment: single_turn
  shuffle_groups: false
  dynamic_rounds: 0
  replay: rollouts
  servers: auto
  tp: 1
  push: auto
  concurrency: auto
  server_args: {}
  start_minutes: 20.0
  bucket_mb: 128.0
  hang_minutes: 10.0
  max_restarts: 3
reward:
  name: math
  path: plugins/reward.py
  function: reward_func
  kwargs:
    salt: pepper
  correct_at: 1.0
  timeout_seconds: 10.0
  timeout_reward: null
  special_tokens: false
  overlong_buffer: null
  overlong_penalty: 1.0
  workers: 1
  truncated: keep
  judge_url: null
  judge_model: null
  judge_max_tokens: 512
  judge_seconds: 60.0
  judge_attempts: 3
  judge_backoff_seconds: 1.0
  judge_per_second: 50.0
agent:
  tools:
  - search
  - visit
  examples: null
  max_turns: 8
  max_observation_chars: 12000
  max_context_tokens: null
  concurrency: 256
  tool_seconds: 120.0
tools:
  corpus: null
  top_k: 10
  snippet_chars: 300
  max_page_chars: 90000
  provider: serper
  search_url: null
  reader_url: https://r.jina.ai
  summary_url: null
  summary_model: null
  search_seconds: 30.0
  reader_seconds: 60.0
  attempts: 3
  backoff_seconds: 0.5
  per_second: 50.0
  max_reply_mb: 2.0
  cache: null
train:
  minibatch_rows: 8
  max_tokens: 8192
  share_prefixes: true
  head_chunk: 512
  recompute: none
  offload_optimizer: false
  offload_reference: false
optim:
  lr: 0.01
  weight_decay: 0.01
  beta1: 0.9
  beta2: 0.999
  eps: 0.0001
  clip_grad: 1.0
  schedule: constant
  warmup_steps: 0
  decay_steps: null
  min_lr: 0.0
  max_skipped: 3
parallel:
  tp: 1
  pp: 1
  cp: 1
  ep: 2
  dp: auto
  vpp: 1
  stage_layers: null
  sequence_parallel: auto
  overlap: auto
cluster:
  nodes: 1
  address: null
  interface: null
  gpus_per_node: 0
  colocate: true
  threads: 1
  timeout_minutes: 30.0
eval:
  every: null
  before: true
  samples: 1
  temperature: null
  max_problems: null
checkpoint:
  keep: 1
  best_metric: null
  best_mode: max
  optimizer_format: fixed_layout
  hf_every: null
  final: true
tracking:
  loggers:
  - console
  project: megarl
  entity: null
  name: null
  tags: null
run:
  dir: runs/experts
  steps: 2
  epochs: null
  seed: 0
  save_every: null
  save_minutes: 30.0
  save_rollouts: false
  max_restarts: 0
  report: false
  profile_step: null
