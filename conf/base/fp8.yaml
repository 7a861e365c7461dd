# FP8 in training and in sampling, for Hopper GPUs. Truncated importance sampling corrects for their mismatch.
fp8: {recipe: blockwise, rollout: true}
