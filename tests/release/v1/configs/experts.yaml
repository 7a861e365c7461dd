# A model with experts on two expert-parallel ranks, trained on the critic run's saved rollouts.
extends: base.yaml
model: {path: models/experts}
data: {train: null}
algorithm: {name: acpo}
rollout: {replay: rollouts}
train: {minibatch_rows: 8}
parallel: {ep: 2}
checkpoint: {optimizer_format: fixed_layout}
run: {dir: runs/experts, steps: 3}
