"""A micro-batch's tree as the tensors that this rank feeds its model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from megatron.core import parallel_state
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from megarl.core.records import Floats, Ints, Row
from megarl.models.attention.tree import QueryRun, plan_blocks
from megarl.models.attention.varlen import plan_runs
from megarl.models.layers import TreeParams
from megarl.models.megatron_model import Model
from megarl.models.rope import rotation
from megarl.planning.flops import Flops
from megarl.platform.device import to_device
from megarl.trainer.batching.tree import Tree, build_tree


@dataclass(frozen=True)
class Predictions:
    """The distinct (position, next token) pairs that the rows train. Context-parallel ranks divide them."""

    count: int
    local: Tensor  # [local pairs]: the numbers of the pairs that this rank computes.
    positions: Tensor  # [local pairs]: each one's position among this rank's tokens.
    targets: Tensor  # [local pairs]: each one's next token.
    index_of_token: Tensor  # [rows, longest response]: each output token's pair, or `count` past the row's end.


@dataclass(frozen=True)
class MicroBatch:
    row_numbers: Ints
    size: int
    flops: int  # Of a forward pass, over all the ranks that share it.
    tokens: Tensor
    attention: TreeParams
    predictions: Predictions
    mask: Tensor  # [rows, longest response]

    def pad(
        self, by_row: dict[int, NDArray[Any]], dtype: DTypeLike = np.float32, token_shape: tuple[int, ...] = ()
    ) -> Tensor:
        """Stack the rows' per-token arrays into [rows, longest response, *token_shape], padded with zeros."""
        padded = np.zeros((*self.mask.shape, *token_shape), dtype)
        for line, row in zip(padded, self.row_numbers, strict=True):
            line[: len(by_row[row])] = by_row[row]
        return to_device(padded, self.mask.device)

    def per_row(self, values: Ints | Floats) -> Tensor:
        """These rows' entries, from an array with one for each row of the rollout."""
        return to_device(values[self.row_numbers], self.mask.device)


# A pass builds each micro-batch when it reaches it, so that a GPU holds only those in flight.
LazyBatch = Callable[[], MicroBatch]


def build_microbatch(row_numbers: Ints, rows: Sequence[Row], model: Model, share_prefixes: bool) -> MicroBatch:
    layout, device = model.layout, model.device
    tree = build_tree([row.input_ids for row in rows], share_prefixes, layout.token_multiple)
    spans = [_context_spans(len(tree.tokens), rank, layout.cp) for rank in range(layout.cp)]
    # Where each token is once all ranks' keys are gathered, in rank order.
    gathered_at = np.argsort(np.concatenate([np.arange(s.start, s.stop) for own in spans for s in own]))
    context_rank = parallel_state.get_context_parallel_rank()
    local = np.concatenate([np.arange(span.start, span.stop) for span in spans[context_rank]])

    def tensor(array: Ints) -> Tensor:
        return to_device(array, device)

    lengths = np.array([len(row.output_ids) for row in rows], np.int64)
    mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
    sources = [path[len(row.prompt_ids) - 1 :] for path, row in zip(tree.paths, rows, strict=True)]
    pairs = [source << 32 | row.output_ids for source, row in zip(sources, rows, strict=True)]
    distinct, pair_of_token = np.unique(np.concatenate([np.zeros(0, np.int64), *pairs]), return_inverse=True)
    of_slot = np.full(mask.shape, len(distinct))
    of_slot[mask] = pair_of_token
    owner, position = np.divmod(gathered_at[distinct >> 32], len(local))
    mine = np.flatnonzero(owner == context_rank)
    predictions = Predictions(len(distinct), *map(tensor, (mine, position[mine], distinct[mine] & 0xFFFFFFFF, of_slot)))

    bounds, kernels = tensor(np.array([0, len(tree.tokens)], np.int32)), model.kernels
    runs = list(_query_runs(tree, spans[context_rank], gathered_at))
    attention = TreeParams(
        qkv_format="thd",
        cu_seqlens_q=bounds,
        cu_seqlens_kv=bounds,
        max_seqlen_q=len(tree.tokens),
        max_seqlen_kv=len(tree.tokens),
        plan=plan_runs(runs, len(tree.tokens), device) if kernels.varlen_attention else plan_blocks(runs, device),
        rotation=rotation(model.architecture, tensor(tree.positions[local]), model.config.params_dtype, kernels.te),
    )
    tokens = tensor(tree.tokens[local])[None]
    flops = Flops.of(model.architecture).total(
        tree.size, int(tree.positions[: tree.size].sum()) + tree.size, len(distinct)
    )
    return MicroBatch(row_numbers, tree.size, flops, tokens, attention, predictions, to_device(mask, device))


def _context_spans(tokens: int, rank: int, ranks: int) -> list[range]:
    """A rank holds two mirrored spans, since later tokens of a long row attend to more."""
    if ranks == 1:
        return [range(tokens)]
    width = tokens // (2 * ranks)
    return [range(n * width, (n + 1) * width) for n in (rank, 2 * ranks - 1 - rank)]


def _query_runs(tree: Tree, spans: list[range], gathered_at: Ints) -> Iterator[QueryRun]:
    for number, span in enumerate(spans):
        for segment in tree.segments:
            end = segment.start + segment.length
            start, stop = max(segment.start, span.start), min(end, span.stop)
            if start < stop:
                keys = gathered_at[segment.path[: len(segment.path) - (end - stop)]]
                yield QueryRun(number * len(span) + start - span.start, stop - start, keys)
