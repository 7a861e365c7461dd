"""Managing the run's processes, above all so that none outlives the run."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SWEEP_SECONDS = 10


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def never_import_torch() -> None:
    """Make `import torch` fail in this process.

    It is for processes that need only a tokenizer, where transformers would spend seconds and 600 MB on importing
    torch.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def kill(processes: list[psutil.Process]) -> None:
    """Kill the processes and their descendants. psutil makes sure that a reused process id is not hit."""
    targets = set(processes)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            targets.update(process.children(recursive=True))
    for process in targets:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.kill()
    psutil.wait_procs(targets, timeout=3)


def kill_when_orphaned(processes: list[psutil.Process]) -> None:
    """Start a watchdog process that kills `processes` when this process ends, even by SIGKILL."""
    reader, _held_until_exit = os.pipe()
    command = [sys.executable, "-m", __name__, *(str(process.pid) for process in processes)]
    os.posix_spawn(sys.executable, command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0)], setsid=True)
    os.close(reader)


def fork_under_supervisor() -> None:
    """Fork, and return only in the child. The parent becomes a supervisor, so that nothing outlives the child.

    When the child ends, or standard input closes, the parent kills all its descendants and exits with the child's
    status, or 128 and the signal that ended it. Call this before any thread starts.
    """
    if sys.platform == "linux":
        # Orphans then become this process's children, so neither a new session nor a daemon's double fork escapes.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, `wait` would not give the status.
    if not (pid := os.fork()):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # A scheduler signals every process.
    child = psutil.Process(pid)

    def kill_when_input_closes() -> None:
        os.read(0, 1)
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()

    threading.Thread(target=kill_when_input_closes, daemon=True).start()
    while (ended := os.wait())[0] != pid:
        pass
    deadline = time.monotonic() + _SWEEP_SECONDS  # Another user's process, or one stuck on a disk, cannot be killed.
    while (left := psutil.Process().children()) and time.monotonic() < deadline:
        kill(left)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    watched = [process for process in psutil.process_iter() if str(process.pid) in sys.argv[1:]]
    sys.stdin.read()
    kill(watched)
