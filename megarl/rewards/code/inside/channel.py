"""A sandbox's side of its connection to the reward process, which carries one JSON value a line."""

import json
import os
import resource
import signal
import sys
from typing import Any

_OPEN_FILES = 64


class Channel:
    """Takes the connection over from standard input, and keeps whatever is printed away from the reward process."""

    def __init__(self) -> None:
        self._reader, self._writer = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
        sys.set_int_max_str_digits(0)
        redirect_streams(os.open(os.devnull, os.O_RDONLY), os.memfd_create("output"))
        self.send("ready")

    def send(self, message: Any) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")
        self._writer.flush()

    def receive(self) -> Any:
        return json.loads(self._reader.readline())


def redirect_streams(source: int, output: int) -> None:
    """Put these files in the place of standard input and output. Standard error goes to a file that nobody reads."""
    for number, descriptor in enumerate([source, output, os.memfd_create("errors")]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # type: ignore[misc]  # noqa: SIM115


def apply_limits(memory_bytes: int, output_bytes: int, processes: int) -> None:
    """Limit every process of the sandbox for good. Output goes to files, so the limit on a file's size covers it."""
    limits = {
        resource.RLIMIT_AS: memory_bytes,
        resource.RLIMIT_FSIZE: output_bytes,
        resource.RLIMIT_NPROC: processes + 1,  # bubblewrap's own first process counts too.
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, value in limits.items():
        inherited = resource.getrlimit(kind)[1]
        value = value if inherited == resource.RLIM_INFINITY else min(value, inherited)
        resource.setrlimit(kind, (value, value))
        # Process 1 is bubblewrap's. A program could trace it, and have it do what the limits forbid.
        resource.prlimit(1, kind, (value, value))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it, and a flood should end the program.
