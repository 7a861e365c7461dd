# SmolLM2-135M trains on the quickstart's sums and on one of reasoning-gym's tasks, half and half.
# It needs `make install-reasoning-gym`.
extends: quickstart
data:
  train: null
  eval: null
tasks:
  sums:
    data:
      train: ${megarl.shipped:examples/data/sums_train.jsonl}
      eval: ${megarl.shipped:examples/data/sums_test.jsonl}
  chain_sum:
    data:
      train: reasoning-gym:chain_sum?size=200&min_terms=2&max_terms=2&min_digits=2&max_digits=2
      eval: reasoning-gym:chain_sum?size=64&min_terms=2&max_terms=2&min_digits=2&max_digits=2
      template: "12 + 19 = \\boxed{31}\n39 - 22 = \\boxed{17}\n{prompt}"
    reward:
      name: reasoning_gym
run:
  dir: runs/mixture_cpu
  steps: 16
