"""Finds free ports for servers, below the kernel's range of ephemeral ports.

A port that is found by binding to port 0 is ephemeral, so any outgoing connection can take it before the server does.
"""

import random
import socket
from itertools import islice
from pathlib import Path

from megarl.core.errors import RunError
from megarl.core.system.network import LOOPBACK

_LOWEST = 20000  # Ray's workers use ports 10000 to 19999.
_LANES = 64
_BLOCK = 16  # With attention DP, SGLang uses ports up to 13 above the one that it is given.
_BLOCK_LANES = 8


def first_ephemeral_port() -> int:
    """Return the lowest port that the kernel gives to outgoing connections."""
    limits = Path("/proc/sys/net/ipv4/ip_local_port_range")
    return int(limits.read_text().split()[0]) if limits.exists() else 32768


def free_ports(count: int, start: int | None = None, lane: int | None = None) -> list[int]:
    """Return `count` ports that are free now. The search begins at `start`, or at random so that runs rarely collide.

    Servers that choose at the same time pass different numbers as `lane`. Each lane is a disjoint set of ports.
    """
    candidates = _usable_ports() if lane is None else _usable_ports()[lane % _LANES :: _LANES]
    ports = list(islice(filter(_is_free, _rotated(candidates, start)), count))
    if len(ports) < count:
        raise RunError(f"Fewer than {count} ports are free from {candidates.start} to {candidates.stop}.")
    return ports


def free_port_block(address: str, lane: int) -> range:
    """Return consecutive ports that are free now, on loopback and at `address`. `lane` is as in `free_ports`."""
    starts = _usable_ports()[:-_BLOCK:_BLOCK][lane % _BLOCK_LANES :: _BLOCK_LANES]
    for start in _rotated(starts):
        block = range(start, start + _BLOCK)
        if all(_is_free(port) and _is_free(port, address) for port in block):
            return block
    raise RunError(f"No {_BLOCK} consecutive ports are free from {starts.start} to {starts.stop}.")


def _usable_ports() -> range:
    top = first_ephemeral_port()
    return range(_LOWEST if top > _LOWEST + 1000 else 1024, top if top > 2048 else 32768)


def _rotated(ports: range, start: int | None = None) -> list[int]:
    first = random.SystemRandom().randrange(len(ports)) if start is None else ports.index(start)
    return [*ports[first:], *ports[:first]]


def _is_free(port: int, address: str = LOOPBACK) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((address, port))
        except OSError:
            return False
    return True
