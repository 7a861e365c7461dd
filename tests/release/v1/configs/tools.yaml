# Evaluates a model that only calls tools: the user's two, and search and visit on the corpus index.
extends: base.yaml
model: {path: models/caller}
data: {eval: data/train.jsonl}
rollout: {environment: agent}
agent:
  tools: [search, visit, "plugins/tools.py:days_between", "plugins/tools.py:weather"]
  max_turns: 4
tools: {corpus: index, top_k: 3, snippet_chars: 60}
run: {dir: runs/tools}
