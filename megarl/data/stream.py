"""Decides the order in which training problems are drawn."""

import math
from collections.abc import Callable
from dataclasses import replace

from megarl.core.errors import UserError
from megarl.core.records import DataCursor, Ints
from megarl.core.seeds import seeded_order


class PromptStream:
    """Hands out positions in an endless sequence of epochs.

    A position always maps to the same problem, so a DataCursor is all the state that resuming needs.
    """

    def __init__(
        self, problems: int, seed: int, shuffle: bool, epochs: int | None, cursor: DataCursor, multiple: int = 1
    ) -> None:
        """Start at the cursor. Each epoch is shuffled, and then cut to a multiple of `multiple` problems."""
        self._problems, self._seed, self._shuffle = problems, seed, shuffle
        self._epoch_length = problems - problems % multiple
        if not self._epoch_length:
            raise UserError(f"data.drop_last leaves no step: rollout.prompts is above the {problems} problems.")
        if cursor.problems not in (None, self._epoch_length):
            raise UserError(
                f"The run was trained on {cursor.problems} problems an epoch, and these settings give "
                f"{self._epoch_length}. Restore them, or start a new run.dir with model.path set to the checkpoint."
            )
        self._end = epochs * self._epoch_length if epochs else math.inf
        self._reissue = list(cursor.pending)
        self._order: tuple[int, Ints] | None = None
        self.cursor = replace(cursor, problems=self._epoch_length)

    @property
    def remaining(self) -> float:
        """The number of positions left to hand out, which is infinite without a limit on epochs."""
        return len(self._reissue) + max(self._end - self.cursor.issued, 0)

    def issue(self, count: int, skips: Callable[[int], bool] = lambda position: False) -> list[int]:
        """Return up to `count` next positions. Those that were pending when the run was resumed come first."""
        again, self._reissue = self._reissue[:count], self._reissue[count:]
        position, fresh = self.cursor.issued, list[int]()
        while len(again) + len(fresh) < count and position < self._end:
            if not skips(position):
                fresh.append(position)
            position += 1
        self.cursor = replace(self.cursor, issued=position, pending=(*self.cursor.pending, *fresh))
        return [*again, *fresh]

    def mark_trained(self, positions: list[int]) -> DataCursor:
        """Mark these positions as trained, and return the new cursor."""
        self.cursor = replace(self.cursor, pending=tuple(sorted({*self.cursor.pending} - {*positions})))
        return self.cursor

    def problem_at(self, position: int) -> int:
        """Return the index of the problem at a position."""
        epoch, offset = divmod(position, self._epoch_length)
        if not self._shuffle:
            return offset
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, seeded_order(self._problems, self._seed, "epoch", epoch)
        return int(self._order[1][offset])
