"""Sends the policy's weights to the inference engines, and makes the two take turns where they share GPUs.

At start-up, `buckets.py` cuts the weights into buckets of up to `rollout.bucket_mb`, and `schedule.py` says which
pipeline stage sends which bucket when. After that, the path of one weight from the optimizer to a server is:

1. `trainer/optimizer.py` updates the Megatron parameter. Each rank holds only its shard, in Megatron's layout.
2. The loop calls `WeightSync.push` (`sync.py`). On shared GPUs the trainer first offloads all but the policy's weights.
   The engines pause generation.
3. `exchange.py` brings the buckets to the ranks that pass them on, in all stages at once. `trainer/gather.py` gathers
   the shards of many weights in one collective, and `packing.py` writes them into a flat buffer in Hugging Face's
   layout. With `fp8.rollout`, `fp8.py` quantizes them on the way.
4. A transport (`transport.py`) passes the buffer on. On separate GPUs, `broadcast.py` broadcasts it from the stage's
   lead rank to all servers. On shared GPUs, every rank has received what the server on its own GPU needs, and
   `shared_memory.py` gives that server a CUDA IPC handle.
5. In each rollout worker, `engines/weight_receiver.py` goes through the schedule, or joins the handles of its server's
   TP ranks. The trainer reaches it through the `EnginePool` (`engines/pool.py`).
6. `engines/sglang/engine.py` has the server load the buffer, with SGLang's `update_weights_from_distributed` or
   `update_weights_from_tensor`. `engines/local/engine.py` copies it into its own model.
7. After the last bucket, the engines flush their KV caches and resume generation.

At start-up, `verification.py` checks that this path delivers every byte.

A LoRA run sends only its adapters, through `adapter.py`, in place of steps 3 to 6. Where the engines cannot take them,
step 3 merges them into a copy of each weight.
"""
