"""Sends the policy's weights to the inference engines, and makes the two take turns where they share GPUs.

The path of one weight, from the optimizer to a server:

1. `trainer/optimizer.py` updates the Megatron parameter. Each rank holds only its shard, in Megatron's layout.
2. The loop calls `WeightSync.push` (`sync.py`). On shared GPUs the trainer first offloads all but the policy's weights.
   The engines pause generation.
3. `trainer/gather.py` gathers the tensor- and expert-parallel shards on the lead rank of each pipeline stage, one
   tensor at a time, and gives each its Hugging Face name and layout. Exporting a model uses the same code.
4. `buckets.py` packs consecutive tensors into a flat buffer of up to `rollout.bucket_mb`. With `fp8.rollout`, `fp8.py`
   first quantizes each weight into E4M3 blocks and their scales.
5. A transport (`transport.py`) moves the bucket. On separate GPUs, `broadcast.py` broadcasts it from the lead rank to
   all servers. On shared GPUs, `shared_memory.py` copies it to every rank, and each gives the server on its own GPU a
   CUDA IPC handle.
6. Meanwhile the tensors' names and shapes, or the handles, go through the `EnginePool` (`engines/pool.py`):
   `rollout/engine_pool.py` calls `rollout/coordinator.py`, which calls the engine of each `rollout/engine_host.py`.
7. `engines/sglang/engine.py` has the server load the bucket, with SGLang's `update_weights_from_distributed` or
   `update_weights_from_tensor`. `engines/local/engine.py` copies it into its own model.
8. After the last bucket, the engines flush their KV caches and resume generation.

At start-up, `verification.py` checks that this path delivers every byte.
"""
