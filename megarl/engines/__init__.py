"""The inference engines, which sample from the policy.

`interface.py` defines one engine, and `pool.py` the trainer's view of all of them. `sglang/` runs an SGLang server as a
subprocess. `local/` samples with transformers inside the worker, and is the default on a CPU.
"""
