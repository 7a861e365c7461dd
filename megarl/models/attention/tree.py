"""Attention over a prefix tree: each query sees the path from the root to itself.

Runs of queries with similar sizes are padded into blocks, and each block is one SDPA call over gathered
keys and values. The gathered copies are large, so the backward pass gathers again.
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

_RUN_QUERIES = 256  # Longer runs are cut, which bounds the mask and skips most of what it hides.
_BLOCK_SCORES = 1 << 20  # Query-key pairs in a block, for each head.
_BLOCK_KEYS = 1 << 15
_PADDING = 1.3  # How many more pairs a block may compute than its runs need.


@dataclass(frozen=True)
class QueryRun:
    """Consecutive queries. The last sees all of `keys`, and each earlier one sees one fewer."""

    start: int
    length: int
    keys: Ints


@dataclass(frozen=True)
class Block:
    queries: Tensor  # [runs, longest run]; a padding slot repeats a real query.
    keys: Tensor  # [runs, most keys]
    last_key: Tensor  # Like `queries`: the last key slot that each may see.
    real_slots: Tensor  # The flat slots that are not padding,
    real_queries: Tensor  # and the queries in them.


def plan_blocks(runs: Sequence[QueryRun], device: torch.device) -> list[Block]:
    pieces = [
        QueryRun(run.start + at, end - at, run.keys[: len(run.keys) - run.length + end])
        for run in runs
        for at in range(0, run.length, _RUN_QUERIES)
        for end in [min(at + _RUN_QUERIES, run.length)]
    ]
    pieces.sort(key=lambda run: (-run.length, -len(run.keys)))
    return [_block(similar, device) for similar in _similar(pieces)]


def tree_attention(query: Tensor, key: Tensor, value: Tensor, blocks: list[Block]) -> Tensor:
    """Each tensor is [tokens, heads, head_dim]. Keys and values may have fewer heads, and more tokens."""
    output: Tensor = _TreeAttention.apply(query, key, value, blocks)
    return output


def _similar(runs: list[QueryRun]) -> Iterator[list[QueryRun]]:
    batch: list[QueryRun] = []
    needed = keys = 0
    for run in runs:
        slots = (len(batch) + 1) * max(keys, len(run.keys))
        pairs = run.length * len(run.keys)
        # Below some thousand pairs, a call costs more than its padding.
        limit = min(_BLOCK_SCORES, _PADDING * (needed + pairs) + 4096)
        if batch and (slots > _BLOCK_KEYS or slots * batch[0].length > limit):
            yield batch
            batch, needed, keys = [], 0, 0
        batch.append(run)
        needed, keys = needed + pairs, max(keys, len(run.keys))
    if batch:
        yield batch


def _block(runs: list[QueryRun], device: torch.device) -> Block:
    starts, lengths, widths = np.array([(run.start, run.length, len(run.keys)) for run in runs]).T[:, :, None]
    slots = np.arange(lengths.max())
    offsets = np.minimum(slots, lengths - 1)
    keys = np.zeros((len(runs), widths.max()), np.int64)
    for row, run in zip(keys, runs, strict=True):
        row[: len(run.keys)] = run.keys
    queries, is_real = starts + offsets, slots < lengths
    arrays = queries, keys, widths - lengths + offsets, np.flatnonzero(is_real), queries[is_real]
    return Block(*(to_device(array, device) for array in arrays))


def _gather(block: Block, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    pairs = (query, block.queries), (key, block.keys), (value, block.keys)
    return [tensor.index_select(0, index.flatten()).unflatten(0, index.shape) for tensor, index in pairs]


def _attend(block: Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The block's real queries' outputs, from gathered [runs, slots, heads, head_dim] tensors."""
    runs, slots, heads, head_dim = query.shape
    kv_heads = key.shape[2]
    # Query heads that share a key head are laid along the query axis, so no kernel needs to repeat keys.
    folded = query.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)
    last_key = block.last_key.repeat_interleave(heads // kv_heads, dim=1)
    visible = torch.arange(key.shape[1], device=key.device) <= last_key[:, None, :, None]
    output = F.scaled_dot_product_attention(folded, key.transpose(1, 2), value.transpose(1, 2), visible)
    output = output.unflatten(2, (slots, -1)).transpose(1, 2).reshape(runs * slots, heads, head_dim)
    return output.index_select(0, block.real_slots)


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block]) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.blocks = blocks
        output = query.new_empty(query.shape)
        for block in blocks:
            output.index_copy_(0, block.real_queries, _attend(block, *_gather(block, query, key, value)))
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        # A shared key collects from every row below it, which bfloat16 could not add up.
        totals = [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in inputs]
        for block in ctx.blocks:
            gathered = [tensor.requires_grad_() for tensor in _gather(block, *inputs)]
            with torch.enable_grad():
                output = _attend(block, *gathered)
            grads = torch.autograd.grad(output, gathered, output_grad.index_select(0, block.real_queries))
            for total, grad, index in zip(totals, grads, (block.queries, block.keys, block.keys), strict=True):
                total.index_add_(0, index.flatten(), grad.flatten(0, 1).to(total.dtype))
        return *(total.to(x.dtype) for total, x in zip(totals, inputs, strict=True)), None
