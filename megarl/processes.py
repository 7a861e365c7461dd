"""Making sure that no process outlives the run."""

import contextlib
import ctypes
import signal
import sys

import psutil

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill(processes: list[psutil.Process]) -> None:
    """Kill the processes and their descendants. psutil notices an id that was reused."""
    doomed = set(processes)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            doomed.update(process.children(recursive=True))
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(doomed, timeout=3)
