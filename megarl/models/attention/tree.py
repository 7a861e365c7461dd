"""Prefix-tree attention on masked SDPA, for a GPU without FlashAttention: each query sees its path from the root.

Query runs of similar size are padded into blocks, and each block is one SDPA call over gathered keys and values.
The gathered copies are large, so the backward pass gathers them again instead of saving them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.core.records import Ints
from megarl.platform.device import to_device

_MAX_RUN_QUERIES = 256  # Longer runs are split, which bounds the mask and skips most masked pairs.
_MAX_BLOCK_SCORES = 1 << 20  # Query-key pairs in a block, for each head.
_MAX_BLOCK_KEYS = 1 << 15
_MAX_PADDING = 1.3  # The pairs that a block may compute, divided by those that its runs need.


@dataclass(frozen=True)
class QueryRun:
    """A run of consecutive queries. The last sees all the indices in `keys`, and each earlier one sees one fewer."""

    start: int
    length: int
    keys: Ints


@dataclass(frozen=True)
class SdpaBlock:
    """The indices for one SDPA call over several query runs, padded to the same size."""

    queries: Tensor  # [runs, longest run]; a padding slot repeats a real query.
    keys: Tensor  # [runs, most keys]
    last_key: Tensor  # [runs, longest run]: the last key slot that each query may see.
    real_slots: Tensor  # [queries]: the slots of the flattened `queries` that are not padding.
    real_queries: Tensor  # [queries]: the query in each of those slots.


def plan_blocks(runs: Sequence[QueryRun], device: torch.device) -> list[SdpaBlock]:
    """Split long query runs, and group runs of similar size into blocks."""
    return block_runs(cut_long_runs(runs), device)


def cut_long_runs(runs: Sequence[QueryRun]) -> list[QueryRun]:
    """Return the runs in the same order, with each long one in several pieces."""
    return [
        QueryRun(run.start + at, end - at, run.keys[: len(run.keys) - run.length + end])
        for run in runs
        for at in range(0, run.length, _MAX_RUN_QUERIES)
        for end in [min(at + _MAX_RUN_QUERIES, run.length)]
    ]


def block_runs(runs: Sequence[QueryRun], device: torch.device) -> list[SdpaBlock]:
    """Group runs of similar size into blocks."""
    by_size = sorted(runs, key=lambda run: (-run.length, -len(run.keys)))
    return [_make_block(similar, device) for similar in _group_by_size(by_size)]


def tree_attention(query: Tensor, key: Tensor, value: Tensor, blocks: list[SdpaBlock]) -> Tensor:
    """Return the attention output, shaped like `query`.

    Each input is [tokens, heads, head_dim]. Keys and values may have fewer heads and more tokens than the queries.
    """
    output: Tensor = _TreeAttention.apply(query, key, value, blocks)
    return output


def _group_by_size(runs: list[QueryRun]) -> Iterator[list[QueryRun]]:
    batch: list[QueryRun] = []
    needed = keys = 0
    for run in runs:
        slots = (len(batch) + 1) * max(keys, len(run.keys))
        pairs = run.length * len(run.keys)
        # Below a few thousand pairs, a call costs more than its padding.
        limit = min(_MAX_BLOCK_SCORES, _MAX_PADDING * (needed + pairs) + 4096)
        if batch and (slots > _MAX_BLOCK_KEYS or slots * batch[0].length > limit):
            yield batch
            batch, needed, keys = [], 0, 0
        batch.append(run)
        needed, keys = needed + pairs, max(keys, len(run.keys))
    if batch:
        yield batch


def _make_block(runs: list[QueryRun], device: torch.device) -> SdpaBlock:
    starts, lengths, widths = np.array([(run.start, run.length, len(run.keys)) for run in runs]).T[:, :, None]
    slots = np.arange(lengths.max())
    offsets = np.minimum(slots, lengths - 1)
    keys = np.zeros((len(runs), widths.max()), np.int64)
    for row, run in zip(keys, runs, strict=True):
        row[: len(run.keys)] = run.keys
    queries, is_real = starts + offsets, slots < lengths
    arrays = queries, keys, widths - lengths + offsets, np.flatnonzero(is_real), queries[is_real]
    return SdpaBlock(*(to_device(array, device) for array in arrays))


def gather_block(block: SdpaBlock, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Return a block's queries, keys and values, each [runs, slots, heads, head_dim]."""
    pairs = (query, block.queries), (key, block.keys), (value, block.keys)
    return [tensor.index_select(0, index.flatten()).unflatten(0, index.shape) for tensor, index in pairs]


def _attend(block: SdpaBlock, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return [queries, heads, head_dim], without padding, from gathered [runs, slots, heads, head_dim] inputs."""
    runs, slots, heads, head_dim = query.shape
    kv_heads = key.shape[2]
    # Query heads that share a key head are folded into the query axis, so the kernel need not repeat keys.
    folded = query.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)
    last_key = block.last_key.repeat_interleave(heads // kv_heads, dim=1)
    visible = torch.arange(key.shape[1], device=key.device) <= last_key[:, None, :, None]
    output = F.scaled_dot_product_attention(folded, key.transpose(1, 2), value.transpose(1, 2), visible)
    output = output.unflatten(2, (slots, -1)).transpose(1, 2).reshape(runs * slots, heads, head_dim)
    return output.index_select(0, block.real_slots)


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[SdpaBlock]) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.blocks = blocks
        output = query.new_empty(query.shape)
        for block in blocks:
            output.index_copy_(0, block.real_queries, _attend(block, *gather_block(block, query, key, value)))
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        # A shared key sums gradients from every row that sees it, and bfloat16 is too coarse for that sum.
        totals = [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in inputs]
        for block in ctx.blocks:
            gathered = [tensor.requires_grad_() for tensor in gather_block(block, *inputs)]
            with torch.enable_grad():
                output = _attend(block, *gathered)
            grads = torch.autograd.grad(output, gathered, output_grad.index_select(0, block.real_queries))
            for total, grad, index in zip(totals, grads, (block.queries, block.keys, block.keys), strict=True):
                total.index_add_(0, index.flatten(), grad.flatten(0, 1).to(total.dtype))
        return *(total.to(x.dtype) for total, x in zip(totals, inputs, strict=True)), None
