"""Recording one rank's GPU memory, kernels, host synchronizations and collectives, by phase and by line of code."""

import math
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType

from torch import UntypedStorage

_BLOCK = 512  # torch's CUDA allocator rounds every size up to a multiple of this.


@dataclass
class PhaseStats:
    """What happened in one phase of a step, such as an update."""

    name: str
    peak_bytes: int = 0
    held_at_peak: dict[str, int] = field(default_factory=dict)  # By the line that allocated it.
    final_bytes: int = 0
    syncs: Counter[str] = field(default_factory=Counter)  # By line.
    collectives: Counter[str] = field(default_factory=Counter)  # By backend and operation.
    collective_bytes: Counter[str] = field(default_factory=Counter)  # Their inputs and outputs, without objects.
    launches: int = 0  # Operators that compute something. A few of torch's launch more than one kernel.
    moved_bytes: int = 0  # What those read and write, if each touches its tensors once.

    @property
    def own_syncs(self) -> int:
        """The host synchronizations in megarl's own code, as opposed to Megatron's."""
        return sum(count for line, count in self.syncs.items() if line.startswith("megarl."))


def calling_line() -> str:
    """Return the innermost line of megarl or Megatron on the stack. A plug-in's work is attributed to its caller."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith(("megarl.", "megatron.")):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "the rehearsal"


class Recorder:
    """Tracks the live GPU storages, and keeps statistics for each phase."""

    def __init__(self) -> None:
        self.phases: list[PhaseStats] = []
        self.pinned_bytes = 0
        self._phase, self._total = PhaseStats("between"), 0
        self._storages: dict[int, tuple[str, int]] = {}  # Each live storage's allocating line and size.
        self._held: Counter[str] = Counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Record the block as a new phase."""
        self._phase = PhaseStats(name)
        self.phases.append(self._phase)
        self._change("", 0)
        yield
        self._phase.final_bytes, self._phase = self._total, PhaseStats("between")

    def record_allocation(self, storage: UntypedStorage) -> None:
        """Count a storage on the GPU for as long as it lives."""
        if id(storage) not in self._storages:
            self._storages[id(storage)] = calling_line(), 0
            weakref.finalize(storage, self._freed, id(storage))
            self.record_resize(storage)

    def record_resize(self, storage: UntypedStorage) -> None:
        """Update the size of a storage that is already counted."""
        line, before = self._storages[id(storage)]
        size = math.ceil(storage.nbytes() / _BLOCK) * _BLOCK
        self._storages[id(storage)] = line, size
        self._change(line, size - before)

    def record_workspace(self, name: str, size: int) -> None:
        """Count memory that a kernel allocates and frees before it returns."""
        self._change(name, size)
        self._change(name, -size)

    def record_pinned(self, size: int) -> None:
        """Count pinned host memory, which torch rounds up to a power of two and never frees."""
        self.pinned_bytes += 1 << (size - 1).bit_length()

    def record_sync(self) -> None:
        """Count one wait of the host for the GPU."""
        self._phase.syncs[calling_line()] += 1

    def record_launch(self, size: int) -> None:
        """Count one kernel, which reads and writes `size` bytes."""
        self._phase.launches += 1
        self._phase.moved_bytes += size

    def record_collective(self, backend: str, operation: str, size: int = 0) -> None:
        """Count one collective, whose tensors have `size` bytes."""
        self._phase.collectives[f"{backend} {operation}"] += 1
        self._phase.collective_bytes[f"{backend} {operation}"] += size

    def _freed(self, key: int) -> None:
        line, size = self._storages.pop(key)
        self._change(line, -size)

    def _change(self, line: str, size: int) -> None:
        self._total += size
        self._held[line] += size
        if self._total > self._phase.peak_bytes:
            self._phase.peak_bytes, self._phase.held_at_peak = self._total, dict(self._held)
