"""The routes of a row: the experts that the sampler chose for each token, in each layer with experts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from megarl.core.prefixes import common_prefix
from megarl.core.records import Ints, Row


def compact_routes(routes: Ints, experts: int) -> Ints:
    """Return [tokens, layers, experts per token] in the smallest dtype, with each route in ascending order."""
    return np.sort(routes.astype(np.min_scalar_type(experts - 1)))


def checked_routes(routes: Ints, experts: int) -> Ints | None:
    """Return `compact_routes`, or None unless each route names different experts, all of which exist."""
    if routes.min(initial=0) < 0 or routes.max(initial=0) >= experts:
        return None
    compact = compact_routes(routes, experts)
    return compact if np.diff(compact).all() else None


def sharing_keys(row: Row) -> Ints:
    """Return a number for each input token. Two rows share a prefix for as long as these are equal.

    Without routes they are the token ids. With routes they are 64-bit hashes of the token and its routes, so a prefix
    tree branches where routes differ, and every row trains on its own routes however it is packed.
    """
    if row.routes is None:
        return row.input_ids
    flat = row.routes.reshape(len(row.routes), np.prod(row.routes.shape[1:]))
    keys: Ints = np.einsum("tn,n->t", flat, _multipliers(flat.shape[1]), dtype=np.uint64, casting="unsafe")
    return keys + row.input_ids.astype(np.uint64)


def with_common_routes(rows: Sequence[Row]) -> list[Row]:
    """Give a token that several of a group's rows share the routes that it has in the first of them.

    Rounding makes a sampler route one prefix differently in different batches. Unless the rows agreed, they would share
    almost nothing. In a dialogue, the first row that has a token is the turn that sampled it.
    """
    inputs, agreed = [row.input_ids for row in rows], list[Row]()
    for row, ids in zip(rows, inputs, strict=True):
        assert row.routes is not None
        lengths = [common_prefix(ids, earlier) for earlier in inputs[: len(agreed)]]
        if shared := max(lengths, default=0):
            routes = agreed[lengths.index(shared)].routes
            assert routes is not None
            row = replace(row, routes=np.concatenate([routes[:shared], row.routes[shared:]]))
        agreed.append(row)
    return agreed


@cache
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
