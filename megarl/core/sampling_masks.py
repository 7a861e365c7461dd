"""The fields in which a row keeps the tokens that top-k and top-p left to the sampler, for `train.sampling_mask`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megarl.core.errors import UserError
from megarl.core.records import Ints, Row

SAMPLING_MASK = "sampling_mask"  # [output tokens, the most that any kept]: the kept ids, padded with -1.
SAMPLING_LOGPROBS = "sampling_logprobs"  # [output tokens]: the sampler's log-probs, normalized over those ids.


def mask_fields(kept: Sequence[Sequence[int]], logprobs: Sequence[float]) -> dict[str, NDArray[Any]]:
    """Return a row's fields, given each output token's kept ids and its log-prob among them."""
    mask = np.full((len(kept), max(map(len, kept), default=1)), -1, np.int32)
    for line, ids in zip(mask, kept, strict=True):
        line[: len(ids)] = ids
    return {SAMPLING_MASK: mask, SAMPLING_LOGPROBS: np.array(logprobs, np.float32)}


def check_mask(row: Row) -> None:
    """Raise UserError unless the row has a mask for each output token, which holds that token."""
    mask, logprobs, tokens = row.fields.get(SAMPLING_MASK), row.fields.get(SAMPLING_LOGPROBS), len(row.output_ids)
    if not tokens:
        return
    if (
        mask is None
        or (mask.ndim, len(mask), mask.dtype.kind) != (2, tokens, "i")
        or not (mask == row.output_ids[:, None]).any(1).all()
        or (row.logprobs is not None and np.shape(logprobs) != (tokens,))  # type: ignore[arg-type]
    ):
        raise UserError(
            f"train.sampling_mask needs the fields {SAMPLING_MASK} and {SAMPLING_LOGPROBS} as the sampler made them, "
            "and a row lacks them. An environment must keep `top_k` and return its rows unchanged, and a replay needs "
            "rollouts that were saved with this setting."
        )


def stacked_masks(rows: Sequence[Row]) -> Ints:
    """Return the masks of the rows' output tokens end to end, [tokens, the widest]."""
    masks = [row.fields[SAMPLING_MASK] for row in rows if len(row.output_ids)]
    width = max((mask.shape[1] for mask in masks), default=1)
    padded = [np.pad(mask, ((0, 0), (0, width - mask.shape[1])), constant_values=-1) for mask in masks]
    return np.concatenate([np.zeros((0, width), np.int32), *padded], dtype=np.int32)
