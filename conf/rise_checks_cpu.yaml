# RISE on subtractions, which SmolLM2-135M learns to check by adding back. Run sft_checks_cpu first.
# Zero-RL: rise.critique=false. PPO with a critic, as in the paper: algorithm.advantage=gae
model:
  path: runs/sft_checks_cpu/hf
data:
  train: ${megarl.shipped:examples/data/differences_train.jsonl}
  eval: ${megarl.shipped:examples/data/differences_dev.jsonl}
  template: "Q: {prompt} ="
algorithm:
  name: rise
  advantage: group
reward:
  name: math
rise:
  critiques: 32
  chat: false
  template: "Q: {question} = {solution}?"
  ratings: [[1, 1], [0, 0]]
rollout:
  prompts: 16
  samples: 8
  max_new_tokens: 36
  temperature: 0.8
optim:
  lr: 2.5e-5
critic:
  lr: 2.5e-5
eval:
  samples: 1
  before: false
cluster:
  gpus_per_node: 0
run:
  dir: runs/rise_checks_cpu
  steps: 8
