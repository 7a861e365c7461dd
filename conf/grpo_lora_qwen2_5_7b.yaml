# GRPO with LoRA on Qwen2.5-7B for one 80 GB GPU, which the trainer and one server share.
extends: grpo_qwen2_5_7b
lora:
  rank: 32
optim:
  lr: 1.0e-5
rollout:
  prompts: 32
train:
  minibatch_rows: 128
parallel:
  tp: 1
cluster:
  gpus_per_node: 1
