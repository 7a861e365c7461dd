"""Helpers that the engines' tests share."""

import re
from pathlib import Path

import numpy as np
import psutil

from megarl.checkpoint.model_folder import open_model
from megarl.engines.interface import EngineSettings
from megarl.engines.ports import free_ports

PROMPT = np.arange(10, 50, dtype=np.int32)


def settings_for(model, folder):
    ports = tuple(free_ports(2))
    return EngineSettings(
        open_model(model, ""), "float32", (), 1, 1024, 16, True, 0, folder / "log", ports, 600, {}, True
    )


def shared_memory_of(server):
    """Return the files in /dev/shm that its processes have mapped."""
    first = psutil.Process(server.process._process.pid)
    maps = "".join(
        Path(f"/proc/{process.pid}/maps").read_text() for process in [first, *first.children(recursive=True)]
    )
    return {Path(name) for name in re.findall(r"/dev/shm/\S+", maps)}
