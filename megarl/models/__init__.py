"""Hugging Face models as Megatron models, and the files of both."""
