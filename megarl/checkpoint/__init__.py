"""Hugging Face and Megatron model files, conversion between them, and quantisation."""
