# A supervised warm start of Qwen2.5-7B on your own chats, for one node of eight 80 GB GPUs.
model:
  path: Qwen/Qwen2.5-7B
data:
  train: ${oc.env:DATA_DIR,data}/sft_train.jsonl
  eval: ${oc.env:DATA_DIR,data}/sft_test.jsonl
  chat: true
  system: Solve the problem step by step, and give the final answer in \boxed{}.
  max_prompt_tokens: 4096
algorithm:
  name: sft
rollout:
  prompts: 128
  max_new_tokens: 8192  # Only for `megarl plan` and `megarl eval`.
optim:
  lr: 1.0e-5
train:
  max_tokens: 16384
  recompute: full
parallel:
  tp: 2
eval:
  every: 20
run:
  dir: runs/sft_qwen2_5_7b
  epochs: 2
  save_every: 100
