# GRPO from the model of sft_qwen2_5_7b, on the same node. Run that recipe first.
extends: grpo_qwen2_5_7b
model:
  path: runs/sft_qwen2_5_7b/hf
