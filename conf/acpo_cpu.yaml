# ACPO on the quickstart's sums, with sixteen updates on each rollout. For its baseline: algorithm.name=dapo
extends: quickstart.yaml
algorithm: {name: acpo, aggregation: seq-mean-token-mean}
rollout: {prompts: 16}
train: {minibatch_rows: 8}
optim: {lr: 4.0e-6}
eval: {every: 2}
run: {dir: runs/acpo_cpu, steps: 6}
