# GRPO from the model of sft_cpu, with no example in the prompt. Run that recipe first.
extends: quickstart
model:
  path: runs/sft_cpu/hf
data:
  template: "{prompt} ="
run:
  dir: runs/grpo_after_sft_cpu
