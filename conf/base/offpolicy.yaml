# Sixteen updates on each rollout.
extends: acpo_paper.yaml
rollout: {prompts: 256}
train: {minibatch_rows: 160}
