"""Attention over a prefix tree: `tree.py` on masked SDPA, and `varlen.py` on FlashAttention."""
