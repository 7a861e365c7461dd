"""Named per-token fields, on their way from `Row.fields` to the tensors that an objective sees."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from megarl.core.errors import UserError
from megarl.core.records import Row
from megarl.trainer.batching.microbatch import MicroBatch
from megarl.trainer.collectives import run_on_all_ranks, union_of


@dataclass(frozen=True)
class TokenField:
    """One field of this rank's rows."""

    by_row: dict[int, NDArray[Any]]  # Each array is [output tokens, *token_shape].
    dtype: DTypeLike = np.float32
    token_shape: tuple[int, ...] = ()

    def pad(self, batch: MicroBatch) -> Tensor:
        """Return the field of a micro-batch's rows, as [rows, longest response, *token_shape]."""
        return batch.pad(self.by_row, self.dtype, self.token_shape)


def read_row_field(name: str, rows: dict[int, Row]) -> TokenField:
    """Check and return the field `name` of this rank's rows. Floats become float32.

    Every rank must call this. The ranks agree on the dtype and the shape, so that an objective sees the same ones
    in every micro-batch, even in an empty one.
    """
    by_row = run_on_all_ranks(lambda: {number: _checked_field(name, number, row) for number, row in rows.items()})
    local_types = {(array.dtype.name, array.shape[1:]) for array in by_row.values()}
    types = set(union_of(local_types))
    return run_on_all_ranks(lambda: _with_common_type(name, by_row, types))


def _checked_field(name: str, number: int, row: Row) -> NDArray[Any]:
    if name not in row.fields:
        present = f"only {', '.join(row.fields)}" if row.fields else "no fields"
        raise UserError(
            f"algorithm.objective needs the field {name!r}, but row {number} of the rollout has {present}. "
            "The environment, or the saved rollout, must put it in every row's `fields`."
        )
    array = np.asarray(row.fields[name])
    if array.dtype.kind not in "biuf" or array.shape[:1] != (len(row.output_ids),):
        raise UserError(
            f"The field {name!r} must hold numbers or booleans, with one entry for each output token. Row {number} of "
            f"the rollout has {len(row.output_ids)} output tokens, and its field is {array.dtype} of shape "
            f"{list(array.shape)}."
        )
    return array


def _with_common_type(
    name: str, by_row: dict[int, NDArray[Any]], types: set[tuple[str, tuple[int, ...]]]
) -> TokenField:
    if not types:
        return TokenField(by_row)
    shapes = sorted({shape for _, shape in types})
    if len(shapes) > 1:
        raise UserError(
            f"The field {name!r} must have the same shape for each token in every row, but has both "
            f"{list(shapes[0])} and {list(shapes[1])}. Pad it to one shape."
        )
    dtype = np.result_type(*(dtype for dtype, _ in types))
    return TokenField(by_row, np.float32 if dtype.kind == "f" else dtype, shapes[0])
