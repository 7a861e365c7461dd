# The warm start of rise_checks_cpu. It shows how to answer a subtraction, and how to check an answer by adding back.
# Half of its ratings are wrong, for right and wrong answers alike, so it does not teach which rating is due.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ${megarl.shipped:examples/data/differences_warm_start.jsonl}
algorithm:
  name: sft
rollout:
  prompts: 8
optim:
  lr: 8.0e-5
  schedule: linear  # The last steps are small, so that the two ratings end up about equally likely.
cluster:
  gpus_per_node: 0
run:
  dir: runs/sft_checks_cpu
  epochs: 1
