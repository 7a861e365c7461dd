# What the fixtures' runs share. Paths are relative to the release's folder.
model: {path: models/dense}
data: {train: data/train.jsonl}
rollout: {prompts: 3, samples: 3, max_new_tokens: 6}
reward: {path: plugins/reward.py, kwargs: {salt: pepper}, workers: 1}
# With the default epsilon, Adam turns the rounding error of a zero gradient into a whole step.
optim: {lr: 0.01, eps: 1.0e-4}
checkpoint: {keep: 1}
cluster: {gpus_per_node: 0, threads: 1}
