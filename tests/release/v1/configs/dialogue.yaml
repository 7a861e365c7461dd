# Evaluates the critic run's Hugging Face export in a dialogue of the user's, beside the run's earlier evaluation.
extends: base.yaml
model: {path: runs/critic/hf}
data: {eval: data/test.jsonl}
rollout: {environment: "plugins/dialogue.py:KeepTalking"}
agent: {max_turns: 3}
eval: {samples: 2}
run: {dir: runs/critic}
