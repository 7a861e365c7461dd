# The quickstart with LoRA at rank 16. Adapters need about ten times the learning rate.
extends: quickstart
lora:
  rank: 16
optim:
  lr: 2.0e-4
run:
  dir: runs/lora_cpu
