# Training only high-entropy tokens, on Qwen2.5-7B, with sixteen mini-batches in each rollout.
extends: base/offpolicy.yaml
algorithm: {name: entropy_top}
