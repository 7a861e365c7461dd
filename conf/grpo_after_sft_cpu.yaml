# The quickstart, from the model of sft_cpu. Run that recipe first.
extends: quickstart
model:
  path: runs/sft_cpu/hf
run:
  dir: runs/grpo_after_sft_cpu
