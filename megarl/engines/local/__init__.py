"""The local engine, which samples with transformers inside the worker's process."""
