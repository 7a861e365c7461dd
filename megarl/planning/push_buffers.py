"""The size of a weight sync's buffers. Imports no torch."""

import math
from functools import cache

from megarl.config.schema import Config
from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.models.lora import saved_table
from megarl.models.weight_table import count_parameters, weight_table
from megarl.planning.lora import plan_lora, why_merged
from megarl.planning.server_layout import keeps_experts_in_order, server_layout

_EXPERT_GATHER_BYTES = 2**31


def buckets_per_gather(gathered_bytes: float, ep: int) -> int:
    """Return how many buckets of experts a stage's lead gathers at once: one for each expert rank, up to 2 GiB."""
    return max(min(ep, int(_EXPERT_GATHER_BYTES // gathered_bytes)), 1)


def buffer_bytes(config: Config, model: Architecture, layout: Layout, value_bytes: int, is_shared: bool) -> int:
    """Return the most GPU memory that the buffers of a weight sync take on any rank."""
    lora = plan_lora(config, model)
    if lora and not why_merged(config, model, lora, "local" if config.rollout.engine == "local" else "sglang"):
        # The adapters are gathered, and go to the host. Each dense one is on the rank already.
        return value_bytes * sum(math.prod(weight.shape) for weight in saved_table(model, lora))
    embedding, largest = (value_bytes * count for count in largest_weights(model))
    limit, whole = config.rollout.bucket_mb * 2**20, count_parameters(model) * value_bytes
    limit /= layout.pp if is_shared else 1  # There, each stage fills a part of every bucket.
    bucket = min(max(largest, int(limit)), whole)
    # A bucket is filled by its size as it is sent, so in FP8 it takes more weights.
    gathered_limit = limit * (value_bytes if config.fp8.rollout else 1)
    gathered = min(max(largest, int(gathered_limit)), whole)
    # One weight at a time is joined from its shards and split again. Quantizing it takes four float32 copies.
    converting = 2 * largest + config.fp8.rollout * 4 * 4 * largest // value_bytes
    if lora:  # What is gathered is merged into copies, one weight at a time in float32.
        converting += 2 * gathered + 4 * largest // value_bytes
    if is_shared:
        previous = layout.pp * bucket  # The server is still loading it.
        parts = server_layout(config).ep if keeps_experts_in_order(config) else 1
        # The ranks of one pipeline need the same experts, unless a server spans stages.
        needed = 1 if layout.ranks // layout.pp % config.rollout.tp == 0 else min(layout.pp, parts)
        sent = max(gathered, _sent_experts(gathered, model, layout.ep, config.rollout.tp, parts, value_bytes))
        spreading = 2 * previous if layout.pp > 1 else 0  # What it sends to all stages, and receives from them.
        working = needed * gathered + max(needed * sent, needed * bucket + converting, spreading)
    else:
        previous = bucket
        received = gathered * buckets_per_gather(gathered_limit, layout.ep)
        working = received + bucket + converting
    # The embedding is a bucket of its own. Under TP, its shards and their concatenation also exist.
    return max(previous + embedding * (3 if layout.tp > 1 else 1), max(previous, embedding) + working)


def _sent_experts(bucket: int, model: Architecture, ep: int, server_tp: int, parts: int, value_bytes: int) -> int:
    """Return the most that a rank sends to its expert-parallel group at once: its share of a bucket, to each taker."""
    if not model.experts or ep == 1:
        return 0
    share = bucket // max(ep // parts, 1) + 2 * model.experts.ffn * model.hidden * value_bytes
    takers = math.ceil(ep / server_tp) * math.ceil(server_tp / min(ep, parts))
    return min(share, bucket) * min(takers, ep - 1)


@cache
def largest_weights(model: Architecture) -> tuple[int, int]:
    """Return the number of parameters in the embedding, and in the largest weight of any layer."""
    table = weight_table(model)
    return math.prod(table[0].shape), max(math.prod(weight.shape) for weight in table if weight.layer is not None)
