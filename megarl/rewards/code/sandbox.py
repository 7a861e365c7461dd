"""Starts Python in bubblewrap, with no network and none of the user's files, and exchanges lines with it."""

import contextlib
import functools
import importlib.util
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any, Literal, Self

from megarl.config.schema import RewardConfig

MIB = 2**20
_START_SECONDS = 60
_NOBODY = 65534
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_PACKAGES = "/packages"
_ENVIRONMENT = {"HOME": "/tmp", "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


class SandboxUnavailable(Exception):
    """A sandbox cannot be started. That is the machine's fault, and not a program's."""


class SandboxEnded(Exception):
    """The process in a sandbox ended or broke the protocol."""


class Sandbox:
    """Runs one of the modules of `inside/` for the length of a `with` block. Leaving it kills every process within."""

    def __init__(self, module: Literal["runner", "checker"], config: RewardConfig) -> None:
        program = f"import sys; sys.path.append({_PACKAGES!r}); from inside.{module} import main; main()"
        command = [*_bubblewrap(config.code_disk_mb * MIB), str(_python()), "-SPB", "-X", "utf8", "-c", program]
        self._longest_line = 8 * config.code_output_mb * MIB  # JSON may write a byte of output as six.
        self._received = bytearray()
        self._socket, own_end = socket.socketpair()
        with own_end:
            # The new session leaves the program no terminal to type into.
            self._process = subprocess.Popen(
                command, stdin=own_end.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env={},
                cwd="/", start_new_session=True,
            )  # fmt: skip

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        assert self._process.stderr
        self._kill()
        self._process.wait()
        self._process.stderr.close()
        self._socket.close()

    def start(self, job: dict[str, Any]) -> None:
        """Wait until the sandbox is up, and give it its job. Raise SandboxUnavailable if it does not come up."""
        deadline = time.monotonic() + _START_SECONDS
        try:
            self.receive(deadline)
            self.send(json.dumps(job).encode(), deadline)
        except (SandboxEnded, TimeoutError):
            assert self._process.stderr
            self._kill()
            cause = self._process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxUnavailable(cause.rstrip(".") or "it ended as it started") from None

    def send(self, line: bytes, deadline: float) -> None:
        """Send one line. Raise TimeoutError after the deadline, or SandboxEnded."""
        self._wait_until(deadline)
        try:
            self._socket.sendall(line + b"\n")
        except ConnectionError:
            raise SandboxEnded from None

    def receive(self, deadline: float) -> bytes:
        """Return the next line. Raise TimeoutError after the deadline, or SandboxEnded."""
        searched = 0
        while (end := self._received.find(b"\n", searched)) < 0:
            searched, data = len(self._received), b""
            self._wait_until(deadline)
            with contextlib.suppress(ConnectionError):
                data = self._socket.recv(MIB)
            if not data or searched > self._longest_line:
                raise SandboxEnded
            self._received += data
        line = bytes(self._received[:end])
        del self._received[: end + 1]
        return line

    def _wait_until(self, deadline: float) -> None:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(seconds)

    def _kill(self) -> None:
        # The group holds the sandbox's first process, and with that one the kernel kills all the others.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


@functools.cache
def _bubblewrap(disk_bytes: int) -> list[str]:
    """Return the command that starts a sandbox, up to the program to run in it."""
    bwrap, mounts = _find("bwrap", "bubblewrap"), _mounts()
    command = [
        bwrap, "--unshare-all", "--unshare-user", "--die-with-parent", "--hostname", "sandbox",
        "--disable-userns",  # In a namespace of its own, the program could mount a file system of any size.
        *(word for name, value in _ENVIRONMENT.items() for word in ("--setenv", name, value)),
        "--setenv", "LD_LIBRARY_PATH", f"{sys.base_prefix}/lib",  # A cluster's module of Python finds libpython by it.
        "--dev", "/dev",
        "--size", str(MIB), "--tmpfs", "/dev/shm",  # For the locks of `multiprocessing`.
        "--size", str(disk_bytes), "--tmpfs", "/tmp",
        *(word for inside, outside in mounts.items() for word in ("--ro-bind", outside, inside)),
        "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp",
    ]  # fmt: skip
    return [*_as_nobody(bwrap, [*mounts.values()]), *command] if _is_root() else command


def _mounts() -> dict[str, str]:
    """Return what a sandbox sees, by its path there: Python, the system's libraries, NumPy and `inside/`."""
    prefix = Path(sys.base_prefix)
    # A conda environment or a build with a shared libpython has libraries beside the standard library.
    libraries = [prefix / "lib", prefix.resolve() / "lib", sysconfig.get_path("stdlib")]
    mounts = {str(path): str(path) for path in [*_SYSTEM_LIBRARIES, *libraries, _python()]}
    packages = [Path(__file__).with_name("inside")]
    if (numpy := importlib.util.find_spec("numpy")) and numpy.origin:
        packages += [Path(numpy.origin).parent, Path(numpy.origin).parent.with_name("numpy.libs")]
    mounts |= {f"{_PACKAGES}/{path.name}": str(path) for path in packages}
    return {inside: os.path.realpath(outside) for inside, outside in mounts.items() if Path(outside).exists()}


def _python() -> Path:
    """Return the interpreter behind any virtual environment, whose other packages a program does not get."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def _is_root() -> bool:
    """Return whether this is the machine's root, and not a user who appears as root in a rootless container."""
    return os.getuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]


def _as_nobody(bwrap: str, needed: list[str]) -> list[str]:
    """Return the start of a command that gives up root, because the kernel applies no process limit to root.

    If nobody else can reach a needed path, such as a Python in /root, an outer bubblewrap first mounts those paths in
    folders that anyone can enter.
    """
    setpriv = _find("setpriv", "util-linux")
    drop = [setpriv, f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
    needed = [*needed, bwrap]
    if all(folder.stat().st_mode & stat.S_IXOTH for path in needed for folder in Path(path).parents):
        return drop
    outer = [bwrap, "--die-with-parent", "--cap-add", "ALL", "--dev", "/dev", "--bind", "/proc", "/proc"]
    outer += ["--dir", "/tmp"]
    for path in dict.fromkeys([*filter(os.path.exists, _SYSTEM_LIBRARIES), *needed, setpriv]):
        outer += ["--dir", str(Path(path).parent), "--ro-bind", path, path]
    return [*outer, *drop]


def _find(program: str, package: str) -> str:
    if not (path := shutil.which(program)):
        raise SandboxUnavailable(f"{program}, of the package {package}, is not on PATH")
    return os.path.realpath(path)
