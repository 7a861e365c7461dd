"""Reading and writing metrics.jsonl, which has one JSON line for each step. `metric_reference` explains its names."""

import json
import math
import os
from pathlib import Path
from typing import cast

from megarl.core.files import atomic_write
from megarl.core.records import Metrics


class MetricsFile:
    """A run's metrics.jsonl. It can be read while a run appends to it, and after a kill has cut a line short."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> list[Metrics]:
        """Return every intact line."""
        return self.scan()[0]

    def scan(self) -> tuple[list[Metrics], list[int]]:
        """Return the intact lines, and the line numbers of the damaged ones. An unfinished last line is in neither."""
        parsed = {number: _parse(line) for number, line in enumerate(self._finished_lines(), 1) if line.strip()}
        return [line for line in parsed.values() if line], [number for number, line in parsed.items() if not line]

    def line(self, step: int) -> Metrics:
        """Return the last line if it belongs to `step`, and otherwise an empty dict."""
        last = _parse(b"".join(self._finished_lines()[-1:]))
        return last if last.get("step") == step else {}

    def append(self, step: int, metrics: Metrics) -> None:
        """Add a line for `step`, and flush it to disk."""
        with self._path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\n"):  # The file was cut short within a line.
                file.write(b"\n")
            file.write(_serialize({"step": step, **metrics}).encode())
            file.flush()
            os.fsync(file.fileno())  # A checkpoint must never be on the disk before its step's line.

    def extend(self, step: int, metrics: Metrics) -> None:
        """Merge `metrics` into the last line if it belongs to `step`, and otherwise add a line for that step."""
        lines, last = self._finished_lines(), self.line(step)
        with atomic_write(self._path) as file:
            file.writelines(f"{line.decode(errors='replace')}\n" for line in (lines[:-1] if last else lines))
            file.write(_serialize({"step": step} | last | metrics))

    def rewrite(self, lines: list[Metrics]) -> None:
        """Replace the whole file with `lines`."""
        with atomic_write(self._path) as file:
            file.writelines(map(_serialize, lines))

    def _finished_lines(self) -> list[bytes]:
        return self._path.read_bytes().split(b"\n")[:-1] if self._path.is_file() else []


def format_reward(reward: float) -> str:
    """Return a reward with three decimals, or with an exponent where those would hide it or fill the line."""
    return f"{reward:.3e}" if 0 < abs(reward) < 1e-4 or abs(reward) >= 1e6 else f"{reward:.3f}"


def finite(metrics: Metrics) -> dict[str, float | None]:
    """Return the metrics with None in place of NaN and infinity, which JSON cannot hold."""
    return {name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()}


def _serialize(metrics: Metrics) -> str:
    return json.dumps(finite(metrics)) + "\n"


def _parse(line: bytes) -> Metrics:
    """Return a line's metrics, or an empty dict unless it has an integer step and holds only numbers and nulls."""
    try:
        metrics = json.loads(line)
        return cast(Metrics, finite(metrics)) if type(metrics["step"]) is int else {}
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return {}
