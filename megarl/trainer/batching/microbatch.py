"""Turning a micro-batch's rows into the tensors that this rank feeds its model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from megatron.core import parallel_state
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from megarl.core.records import Floats, Ints, Row
from megarl.core.routes import sharing_keys
from megarl.core.sampling_masks import stacked_masks
from megarl.models.attention.cpu import CpuPlan, plan_cpu
from megarl.models.attention.pieces import Piece, cut_into_pieces, plan_pieces
from megarl.models.attention.tree import QueryRun, SdpaBlock, plan_blocks
from megarl.models.attention.varlen import VarlenPlan, plan_runs
from megarl.models.megatron_model import Model
from megarl.models.rope import rotation
from megarl.models.tree_params import TreeParams
from megarl.planning.flops import Flops
from megarl.platform.device import to_device
from megarl.trainer.batching.routes import PackedRoutes, pack_routes
from megarl.trainer.batching.tree import Tree, build_tree


@dataclass(frozen=True)
class Predictions:
    """The distinct (position, next token) pairs that a micro-batch trains.

    Rows that share a prefix share its pairs, so each is computed once, by the context-parallel rank with its position.
    """

    count: int
    local: Tensor  # [local pairs]: the numbers of the pairs that this rank computes.
    positions: Tensor  # [local pairs]: each one's position among this rank's tokens.
    targets: Tensor  # [local pairs]: each one's next token.
    index_of_token: Tensor  # [rows, longest response]: each output token's pair, or `count` past the row's end.
    kept: Tensor | None = None  # [local pairs, width]: each one's sampling mask. With masks, no two rows share a pair.


@dataclass(frozen=True)
class MicroBatch:
    """The inputs of one forward pass, and the map from its outputs back to rows."""

    row_numbers: Ints  # [rows]: each row's number in the rollout.
    size: int  # The number of packed tokens, without padding.
    flops: int  # The FLOPs of a forward pass, summed over the ranks that take part.
    tokens: Tensor  # [1, this rank's tokens]
    attention: TreeParams
    predictions: Predictions
    mask: Tensor  # [rows, longest response]: true at output tokens, and false at padding.

    def pad(
        self, by_row: dict[int, NDArray[Any]], dtype: DTypeLike = np.float32, token_shape: tuple[int, ...] = ()
    ) -> Tensor:
        """Stack the rows' per-token arrays into [rows, longest response, *token_shape], padded with zeros."""
        padded = np.zeros((*self.mask.shape, *token_shape), dtype)
        for line, row in zip(padded, self.row_numbers, strict=True):
            line[: len(by_row[row])] = by_row[row]
        return to_device(padded, self.mask.device)

    def per_row(self, values: Ints | Floats) -> Tensor:
        """Select these rows' entries, [rows], from an array with one for each row of the rollout."""
        return to_device(values[self.row_numbers], self.mask.device)


@dataclass(frozen=True)
class PackedRows:
    """A micro-batch as arrays in host memory. The fields are those of `MicroBatch`, or what they are made from."""

    row_numbers: Ints
    size: int
    padded_size: int
    flops: int
    tokens: Ints  # [this rank's tokens]
    positions: Ints  # [this rank's tokens]: each token's position in its own row.
    runs: list[QueryRun]
    prediction_count: int
    predictions: tuple[Ints, Ints, Ints, Ints]  # The tensors of `Predictions`, in order.
    mask: NDArray[np.bool_]
    pieces: list[Piece]  # Empty unless the model has linear attention.
    gathered_at: Ints  # [packed tokens]
    routes: PackedRoutes | None
    kept: Ints | None


def pack_rows(
    row_numbers: Ints,
    rows: Sequence[Row],
    model: Model,
    share_prefixes: bool,
    replays_routes: bool = False,
    uses_masks: bool = False,
) -> PackedRows:
    """Pack rows into a prefix tree, and return this context-parallel rank's part. Any thread may call this."""
    layout = model.layout
    keys = [sharing_keys(row) for row in rows]  # Every model gets the tree that the micro-batch was planned for.
    tree = build_tree([row.input_ids for row in rows], share_prefixes, layout.token_multiple, keys)
    spans = [_context_spans(len(tree.tokens), rank, layout.cp) for rank in range(layout.cp)]
    # Each token's offset once all context-parallel ranks' tokens are gathered in rank order.
    gathered_at = np.argsort(np.concatenate([np.arange(s.start, s.stop) for own in spans for s in own]))
    context_rank = parallel_state.get_context_parallel_rank()
    local = np.concatenate([np.arange(span.start, span.stop) for span in spans[context_rank]])

    lengths = np.array([len(row.output_ids) for row in rows], np.int64)
    mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
    offsets, targets, index_of_token = _predictions(tree, rows, mask, merges=not uses_masks)
    owners, positions = np.divmod(gathered_at[offsets], len(local))
    owned = np.flatnonzero(owners == context_rank)
    query_key_pairs = int(tree.positions[: tree.size].sum()) + tree.size
    segments = [(segment.start, segment.path) for segment in tree.segments]
    return PackedRows(
        row_numbers=row_numbers,
        size=tree.size,
        padded_size=len(tree.tokens),
        flops=Flops.of(model.architecture).total(tree.size, query_key_pairs, len(targets)),
        tokens=tree.tokens[local],
        positions=tree.positions[local],
        runs=list(_query_runs(tree, spans[context_rank], gathered_at)),
        prediction_count=len(targets),
        predictions=(owned, positions[owned], targets[owned], index_of_token),
        mask=mask,
        pieces=cut_into_pieces(segments) if model.architecture.linear_attention else [],
        gathered_at=gathered_at,
        routes=pack_routes(rows, tree, local, model) if replays_routes else None,
        kept=stacked_masks(rows)[owned] if uses_masks else None,
    )


def upload(packed: PackedRows, model: Model, route_counts: Tensor | None = None) -> MicroBatch:
    """Copy packed rows to the model's device without waiting for it, and add its rotary embedding.

    With `route_counts`, the routers replay the packed routes. See `ReplayedRoutes.counts`.
    """
    device, kernels, linear = model.device, model.kernels, model.architecture.linear_attention

    def tensor(array: NDArray[Any]) -> Tensor:
        return to_device(array, device)

    predictions = Predictions(packed.prediction_count, *map(tensor, packed.predictions))
    if packed.kept is not None:
        predictions = replace(predictions, kept=tensor(packed.kept))
    bounds = tensor(np.array([0, packed.padded_size], np.int32))
    attention = TreeParams(
        qkv_format="thd",
        cu_seqlens_q=bounds,
        cu_seqlens_kv=bounds,
        max_seqlen_q=packed.padded_size,
        max_seqlen_kv=packed.padded_size,
        plan=_attention_plan(packed, model),
        rotation=rotation(model.architecture, tensor(packed.positions), model.config.params_dtype, kernels.te),
        pieces=plan_pieces(packed.pieces, packed.gathered_at, linear.window, tensor) if linear else None,
        routes=packed.routes.upload(route_counts) if packed.routes and route_counts is not None else None,
    )
    tokens, mask = tensor(packed.tokens)[None], tensor(packed.mask)
    return MicroBatch(packed.row_numbers, packed.size, packed.flops, tokens, attention, predictions, mask)


def _attention_plan(packed: PackedRows, model: Model) -> VarlenPlan | CpuPlan | list[SdpaBlock]:
    if model.kernels.varlen_attention:
        return plan_runs(packed.runs, model.device)
    return plan_cpu(packed.runs) if model.device.type == "cpu" else plan_blocks(packed.runs, model.device)


def _predictions(tree: Tree, rows: Sequence[Row], mask: NDArray[np.bool_], merges: bool) -> tuple[Ints, Ints, Ints]:
    """Return each pair's offset and next token, and `Predictions.index_of_token`. `merges` makes equal pairs one."""
    # An output token is predicted from the token before it. Both go into one integer, which np.unique can compare.
    offsets = [path[len(row.prompt_ids) - 1 :] for path, row in zip(tree.paths, rows, strict=True)]
    pairs = [row_offsets << 32 | row.output_ids for row_offsets, row in zip(offsets, rows, strict=True)]
    every = np.concatenate([np.zeros(0, np.int64), *pairs])
    distinct, inverse = np.unique(every, return_inverse=True) if merges else (every, np.arange(len(every)))
    index_of_token = np.full(mask.shape, len(distinct))
    index_of_token[mask] = inverse
    return distinct >> 32, distinct & 0xFFFFFFFF, index_of_token


def _context_spans(tokens: int, rank: int, ranks: int) -> list[range]:
    """Return the spans of the packed tokens that a context-parallel rank holds.

    Each rank gets an early and a late span, which balances the work, since later tokens attend to more keys.
    """
    if ranks == 1:
        return [range(tokens)]
    width = tokens // (2 * ranks)
    return [range(n * width, (n + 1) * width) for n in (rank, 2 * ranks - 1 - rank)]


def _query_runs(tree: Tree, spans: list[range], gathered_at: Ints) -> Iterator[QueryRun]:
    """Yield the part of each segment that lies in this rank's spans, with the gathered keys that it attends to."""
    for number, span in enumerate(spans):
        for segment in tree.segments:
            end = segment.start + segment.length
            start, stop = max(segment.start, span.start), min(end, span.stop)
            if start < stop:
                keys = gathered_at[segment.path[: len(segment.path) - (end - stop)]]
                yield QueryRun(number * len(span) + start - span.start, stop - start, keys)
