# Trains the converted folder with a reward, an environment, an advantage and an objective of the user's.
extends: base.yaml
model: {path: converted}
algorithm:
  objective: plugins/objective.py:FirstTokens
  advantage: plugins.advantage:above_group_mean
  kl_coef: 0.01
  kwargs: {advantage_scale: 2.0, kept_tokens: 4, retry_text: " No. Again:"}
rollout: {environment: "plugins/environment.py:SecondTry"}
checkpoint: {final: false}
run: {dir: runs/plugins, steps: 2, save_rollouts: true}
