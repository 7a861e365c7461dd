"""The run's processes: keeping them light, and making sure that none outlives it."""

import contextlib
import ctypes
import os
import signal
import sys

import psutil

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def never_import_torch() -> None:
    """For a process that needs only a tokenizer: transformers would spend seconds and 600 MB on torch."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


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


def kill_when_orphaned(processes: list[psutil.Process]) -> None:
    """Start a watcher that kills the processes when this one ends, however it ends."""
    reader, _held_until_exit = os.pipe()
    command = [sys.executable, "-m", __name__, *(str(process.pid) for process in processes)]
    os.posix_spawn(sys.executable, command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0)], setsid=True)
    os.close(reader)


if __name__ == "__main__":
    watched = [process for process in psutil.process_iter() if str(process.pid) in sys.argv[1:]]
    sys.stdin.read()
    kill(watched)
