"""Handling SIGTERM and SIGUSR1, with which a scheduler warns that the job is about to be killed."""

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
    """Make this process ignore the stop signals, without passing that on to its children.

    A scheduler signals every process of a job, and a Ray actor must stay alive until the checkpoint is saved. Blocking
    the signals is not enough, since multiprocessing unblocks SIGTERM, and a plug-in's children would inherit SIG_IGN.
    So a harmless C function becomes their handler. Python's `signal.signal` works only on the main thread.
    """
    libc = ctypes.CDLL(None)

    def handle_with(handler: object) -> None:
        for number in STOP_SIGNALS:
            libc.signal(number, handler)

    handle_with(libc.getpid)
    os.register_at_fork(after_in_child=lambda: handle_with(None))  # The default, which `exec` also restores.


def unblock_stop_signals() -> None:
    """Unblock the stop signals in this thread, so that processes started by plug-ins do not inherit them blocked."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def blocking_stop_signals() -> Iterator[None]:
    """Block the stop signals in the block. A process started there inherits that, and so stays alive during a save."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@dataclass
class StopRequest:
    """Records that a stop signal arrived.

    Until training starts there is nothing to save, so the signal raises Preempted at once. After that it only sets
    `is_set`, and the loop stops at a point where it can save.
    """

    is_set: bool = False
    is_deferred: bool = False  # Whether a signal waits for `check` instead of raising at once.

    def listen(self) -> None:
        """Install the signal handlers."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: self.set())

    def set(self) -> None:
        """Request a stop. Raise Preempted at once, unless stops are deferred or one was requested before."""
        was_set, self.is_set = self.is_set, True
        if not self.is_deferred and not was_set:
            raise Preempted

    def defer_once_running(self, event: Event) -> None:
        """Defer stops from the first event that shows that the loop has started."""
        self.is_deferred |= isinstance(event, Phase)

    def check(self) -> None:
        """Raise Preempted if a stop was requested."""
        if self.is_set:
            raise Preempted
