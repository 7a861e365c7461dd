"""How a source without engines divides its reading among the trainer's ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.core.errors import MegarlError, RunError


@dataclass(frozen=True)
class Ranks:
    """One rank's place among all, and a collective that returns every rank's value in rank order."""

    rank: int = 0
    count: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]

    def share_of[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's consecutive part of `items`."""
        return items[len(items) * self.rank // self.count : len(items) * (self.rank + 1) // self.count]

    def concatenate[T](self, work: Callable[[], list[T]]) -> list[T]:
        """Run `work` on every rank, and return all their results end to end. One rank's error is raised on all."""
        own: list[T] | MegarlError
        try:
            own = work()
        except MegarlError as error:
            own = error
        except OSError as error:
            own = RunError(str(error))
        results = self.gather(own)
        for result in results:
            if isinstance(result, MegarlError):
                raise result
        return [item for result in results for item in result]


ONE_RANK = Ranks()
