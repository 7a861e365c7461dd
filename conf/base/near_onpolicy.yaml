# Two updates on each rollout.
extends: acpo_paper.yaml
rollout: {prompts: 128}
train: {minibatch_rows: 640}
