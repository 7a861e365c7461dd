# Training only low-entropy tokens, on Qwen2.5-7B, with two mini-batches in each rollout.
extends: base/near_onpolicy.yaml
algorithm: {name: entropy_bottom}
