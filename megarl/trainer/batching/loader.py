"""Supplying a pass with its micro-batches, each built shortly before it is needed."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from torch import Tensor

from megarl.core.records import Ints, Row
from megarl.models.megatron_model import Model
from megarl.trainer.batching.microbatch import MicroBatch, PackedRows, pack_rows, upload


@dataclass(frozen=True)
class MicroBatchLoader:
    """This rank's micro-batches for one model.

    A thread packs the next one in host memory while the model runs. The device holds only those in flight.
    """

    planned: list[Ints]  # The row numbers of each micro-batch.
    rows: dict[int, Row]
    model: Model
    share_prefixes: bool
    timing: Callable[[], AbstractContextManager[None]]  # Wraps the part of the work that the pass waits for.
    route_counts: Tensor | None = None  # Set if the model replays the rows' routes. See `ReplayedRoutes.counts`.
    uses_masks: bool = False  # Log-probs are normalized over the rows' sampling masks.

    def __len__(self) -> int:
        return len(self.planned)

    @contextmanager
    def prefetching(self) -> Iterator[Callable[[int], MicroBatch]]:
        """Yield a function that returns a micro-batch by its number. Each model chunk must ask in ascending order."""
        packed: dict[int, Future[PackedRows]] = {}
        uses: Counter[int] = Counter()

        def prefetch(number: int) -> None:
            if number < len(self) and number not in packed:
                packed[number] = pool.submit(self._pack, number)

        def load(number: int) -> MicroBatch:
            prefetch(number)
            uses[number] += 1
            future = packed.pop(number) if uses[number] == len(self.model.chunks) else packed[number]
            with self.timing():
                batch = upload(future.result(), self.model, self.route_counts)
            prefetch(number + 1)
            return batch

        with ThreadPoolExecutor(1, "prefetch") as pool:
            prefetch(0)
            yield load

    def _pack(self, number: int) -> PackedRows:
        row_numbers = self.planned[number]
        rows = [self.rows[row] for row in row_numbers]
        replays_routes = self.route_counts is not None
        return pack_rows(row_numbers, rows, self.model, self.share_prefixes, replays_routes, self.uses_masks)
