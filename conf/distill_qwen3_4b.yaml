# On-policy distillation of Qwen3-30B-A3B into Qwen3-4B, for one node of eight 80 GB GPUs.
model:
  path: Qwen/Qwen3-4B-Instruct-2507
teacher:
  path: Qwen/Qwen3-30B-A3B-Instruct-2507
data:
  train: ${oc.env:DATA_DIR,data}/gsm8k_train.jsonl
  eval: ${oc.env:DATA_DIR,data}/gsm8k_test.jsonl
  chat: true
  system: Solve the problem step by step, and give the final answer in \boxed{}.
  max_prompt_tokens: 1024
algorithm:
  name: distill
rollout:
  prompts: 128
  samples: 4
  max_new_tokens: 2048
optim:
  lr: 5.0e-6
train:
  max_tokens: 16384
  recompute: full
parallel:
  ep: 8  # For the teacher.
eval:
  every: 10
  temperature: 0
run:
  epochs: 1
  save_every: 20
