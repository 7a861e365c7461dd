# GRPO on GSM8K with the real SGLang server, sized for a CPU. docs/recipes.md says where the files come from.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ${oc.env:DATA_DIR,data}/gsm8k_train.jsonl
  eval: ${oc.env:DATA_DIR,data}/gsm8k_test.jsonl
  chat: true
  template: "{prompt}\nWork it out briefly, and end with the number."
rollout:
  engine: sglang
  prompts: 4
  samples: 8
  max_new_tokens: 128
reward:
  name: math_lenient  # A model this small hardly ever boxes its answer.
train:
  max_tokens: 1024
optim:
  lr: 5.0e-6
eval:
  max_problems: 32
  temperature: 0
cluster:
  gpus_per_node: 0
run:
  steps: 5
  save_rollouts: true
