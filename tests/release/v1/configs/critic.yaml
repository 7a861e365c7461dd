# RISE, which trains a critic. Eight problems, so the run crosses an epoch before it stops and another after.
extends: base.yaml
data: {eval: data/test.jsonl}
algorithm: {name: rise, kl_reward: 0.01}
rise:
  critiques: 2
  template: "{question} {solution} Rating:"
  chat: false
  reward_path: plugins/reward.py
  reward_kwargs: {levels: 3}
critic: {lr: 0.005, minibatch_rows: 5}
train: {minibatch_rows: 8}
optim: {schedule: linear, warmup_steps: 1, decay_steps: 8}
run: {dir: runs/critic, steps: 6, save_rollouts: true}
