"""Per-token values that a gradient-free pass computed, stored by row and readable by any rank."""

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megarl.core.records import Floats, Ints, RolloutIndex
from megarl.trainer.batching.packing import Plan


def rows_by_rank(plan: Plan) -> list[Ints]:
    return [np.concatenate([np.zeros(0, np.int64), *batches]) for batches in plan]


class PerTokenStore:
    """Each data-parallel rank of the last stage keeps the rows that it computed."""

    def __init__(self, index: RolloutIndex, plan: Plan, values: dict[int, Floats]) -> None:
        self._lengths, self._values = index.output_length, values
        self._owner = np.full(len(index), -1)
        for rank, rows in enumerate(rows_by_rank(plan)):
            self._owner[rows] = rank

    def fetch(self, plan: Plan) -> dict[int, Floats]:
        """The rows that `plan` gives this rank. Every data-parallel rank of the last stage must call it."""
        if len(plan) == 1:
            return self._values
        group = parallel_state.get_data_parallel_group_gloo()  # The values are on the host, and are wanted there.
        wanted, me = rows_by_rank(plan), group.rank()
        outgoing = [rows[self._owner[rows] == me] for rows in wanted]
        incoming = [wanted[me][self._owner[wanted[me]] == rank] for rank in range(len(plan))]
        sent = np.concatenate(
            [np.zeros(0), *(self._values[row] for rows in outgoing for row in rows)], dtype=np.float32
        )
        sizes = [[int(self._lengths[rows].sum()) for rows in side] for side in (incoming, outgoing)]
        received = torch.empty(sum(sizes[0]))
        dist.all_to_all_single(received, torch.from_numpy(sent), sizes[0], sizes[1], group)
        rows = np.concatenate(incoming)
        return dict(zip(rows.tolist(), np.split(received.numpy(), np.cumsum(self._lengths[rows])), strict=False))
