"""A scheduler's notice that the job is about to be killed."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from megarl.core.errors import Preempted
from megarl.core.records import Event, Phase

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def ignore_stop_signals() -> None:
    """For a Ray actor, which must outlast the save when a scheduler signals every process of a job.

    Blocking them is not enough, since multiprocessing unblocks SIGTERM, and a plug-in's children would inherit SIG_IGN.
    So a C function that does nothing handles them. Python's own `signal` would need the main thread.
    """
    libc = ctypes.CDLL(None)

    def handle_with(handler: object) -> None:
        for number in STOP_SIGNALS:
            libc.signal(number, handler)

    handle_with(libc.getpid)
    os.register_at_fork(after_in_child=lambda: handle_with(None))  # The default, which `exec` also restores.


def unblock_stop_signals() -> None:
    """For the thread of an actor that runs plug-ins, whose children would inherit Ray's blocked signals."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def blocking_stop_signals() -> Iterator[None]:
    """A process that is started in the block inherits the blocked signals, and so outlasts a save."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@dataclass
class StopRequest:
    is_set: bool = False
    is_deferred: bool = False  # From the first step on, the loop chooses the moment, so that it can save.

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: self.set())

    def set(self) -> None:
        was_set, self.is_set = self.is_set, True
        if not self.is_deferred and not was_set:
            raise Preempted

    def defer_once_running(self, event: Event) -> None:
        self.is_deferred |= isinstance(event, Phase)

    def check(self) -> None:
        if self.is_set:
            raise Preempted
