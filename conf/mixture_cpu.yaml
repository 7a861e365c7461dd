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
  gcd:
    data:
      train: reasoning-gym:gcd?size=200&max_value=200
      eval: reasoning-gym:gcd?size=64&max_value=200
      template: "The GCD of 12 and 18 is \\boxed{6}\n{prompt} The GCD is"
    reward:
      name: reasoning_gym
run:
  dir: runs/mixture_cpu
  steps: 16
