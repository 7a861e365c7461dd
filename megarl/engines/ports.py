"""Finds free ports for servers, below the kernel's range of ephemeral ports.

A port that is found by binding to port 0 is ephemeral, so any outgoing connection can take it before the server does.
"""

import random
import socket
from pathlib import Path

from megarl.core.errors import RunError
from megarl.core.system.network import LOOPBACK

_LOWEST = 20000  # Ray's workers use ports 10000 to 19999.
_LANES = 64


def first_ephemeral_port() -> int:
    """Return the lowest port that the kernel gives to outgoing connections."""
    limits = Path("/proc/sys/net/ipv4/ip_local_port_range")
    return int(limits.read_text().split()[0]) if limits.exists() else 32768


def free_ports(count: int, start: int | None = None, lane: int | None = None) -> list[int]:
    """Return `count` ports that are free now. The search begins at `start`, or at random so that runs rarely collide.

    Servers that choose at the same time pass different numbers as `lane`. Each lane is a disjoint set of ports.
    """
    top = first_ephemeral_port()
    candidates = range(_LOWEST if top > _LOWEST + 1000 else 1024, top if top > 2048 else 32768)
    candidates = candidates if lane is None else candidates[lane % _LANES :: _LANES]
    first = random.SystemRandom().randrange(len(candidates)) if start is None else candidates.index(start)
    ports: list[int] = []
    for port in [*candidates[first:], *candidates[:first]]:
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        ports.append(port)
        if len(ports) == count:
            return ports
    raise RunError(f"Fewer than {count} ports are free from {candidates.start} to {candidates.stop}.")
