# A supervised warm start on a CPU, which shows SmolLM2-135M some sums in a box. grpo_after_sft_cpu continues it.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ${megarl.shipped:examples/data/sums_worked_train.jsonl}
  eval: ${megarl.shipped:examples/data/sums_worked_test.jsonl}
  template: "12 + 9 = \\boxed{21}\n{prompt} ="
algorithm:
  name: sft
rollout:
  prompts: 8
optim:
  lr: 2.0e-5
cluster:
  gpus_per_node: 0
run:
  dir: runs/sft_cpu
  epochs: 1
