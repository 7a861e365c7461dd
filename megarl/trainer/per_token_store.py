"""One number for each output token, such as a log-prob or a value, stored by row and readable by any rank."""

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megarl.core.records import Floats, Ints, RolloutIndex
from megarl.trainer.batching.packing import Plan


def rows_by_rank(plan: Plan) -> list[Ints]:
    """Return the row numbers that a plan gives to each data-parallel rank."""
    return [np.concatenate([np.zeros(0, np.int64), *batches]) for batches in plan]


def is_last_stage() -> bool:
    """Return whether this rank is in the last pipeline stage, which computes the outputs and the loss."""
    return bool(parallel_state.is_pipeline_last_stage(ignore_virtual=True))


class PerTokenStore:
    """Keeps each row's values in the host memory of the last-stage rank that computed them.

    A later pass may give a row to another data-parallel rank, which then gets the values through `fetch`.
    """

    def __init__(self, index: RolloutIndex, plan: Plan, values: dict[int, Floats]) -> None:
        """`values` maps each row that `plan` gives this rank to an array of shape [output tokens]."""
        self.local_values = values
        self._lengths = index.output_length
        self._owner = np.full(len(index), -1)
        for rank, rows in enumerate(rows_by_rank(plan)):
            self._owner[rows] = rank

    def fetch(self, plan: Plan) -> dict[int, Floats]:
        """Return the values of the rows that `plan` gives this rank, or nothing outside the last pipeline stage.

        Every rank must call this, since it is an all-to-all between the data-parallel ranks if any row has moved.
        """
        if not (plan[0] and is_last_stage()):  # Every rank has the same number of micro-batches.
            return {}
        wanted = rows_by_rank(plan)
        if all((self._owner[rows] == rank).all() for rank, rows in enumerate(wanted)):
            return self.local_values
        group = parallel_state.get_data_parallel_group_gloo()  # The values are on the host, and are wanted there.
        me = group.rank()
        outgoing = [rows[self._owner[rows] == me] for rows in wanted]
        incoming = [wanted[me][self._owner[wanted[me]] == rank] for rank in range(len(plan))]
        sent = np.concatenate(
            [np.zeros(0), *(self.local_values[row] for rows in outgoing for row in rows)], dtype=np.float32
        )
        receive_sizes = [int(self._lengths[rows].sum()) for rows in incoming]
        send_sizes = [int(self._lengths[rows].sum()) for rows in outgoing]
        received = torch.empty(sum(receive_sizes))
        dist.all_to_all_single(received, torch.from_numpy(sent), receive_sizes, send_sizes, group)
        rows = np.concatenate(incoming)
        return dict(zip(rows.tolist(), np.split(received.numpy(), np.cumsum(self._lengths[rows])), strict=False))
