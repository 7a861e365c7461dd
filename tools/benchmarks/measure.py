"""Runs a command, and measures its wall time and peak memory."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from megarl.core.records import Metrics
from megarl.tracking.run_folder import RunFolder

ROOT = Path(__file__).resolve().parents[2]
GIB = 2**30


@dataclass(frozen=True)
class Measurement:
    """A command's wall time and the highest memory use that was sampled."""

    seconds: float
    peak_bytes: int


def proportional_bytes(process: psutil.Process) -> int:
    """Return the proportional set size (PSS) of a process and its descendants, which counts shared pages once."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


def anonymous_bytes(process: psutil.Process) -> int:
    """Return a process's resident memory without mapped files, whose pages the kernel can reclaim."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def measure(
    command: Sequence[object], log: Path, memory: Callable[[psutil.Process], int] | None = None, interval: float = 1
) -> Measurement:
    """Run `command` in the repository's root with its output in `log`, and call `memory` every `interval` seconds."""
    started, peak = time.monotonic(), 0
    with log.open("w") as file:
        process = psutil.Popen([str(word) for word in command], cwd=ROOT, stdout=file, stderr=subprocess.STDOUT)
        while (status := process.poll()) is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, memory(process) if memory else 0)
            time.sleep(interval)
    if status:
        raise SystemExit(f"{command} failed:\n{log.read_text()[-3000:]}")
    return Measurement(time.monotonic() - started, peak)


def train(config: dict[str, Any], folder: Path, overrides: Sequence[str] = ()) -> tuple[list[Metrics], float]:
    """Train on the CPU in `folder`. Return the metrics, and the seconds from the command to the first rollout."""
    (folder / "conf.yaml").write_text(yaml.safe_dump(config))
    fixed, started = [f"run.dir={folder}/run", "cluster.gpus_per_node=0", "checkpoint.final=false"], time.time()
    measure([sys.executable, "-m", "megarl", "train", folder / "conf.yaml", *fixed, *overrides], folder / "log")
    run = RunFolder(folder / "run")  # Copying the model's files is the last thing that a run does before it samples.
    return run.metrics.read(), run.model_files.stat().st_mtime - started
