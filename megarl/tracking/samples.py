"""Storing a few episodes of each step as text in `samples/`, and reading them back for the report."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megarl.core.files import atomic_write, by_step, check_format_version
from megarl.core.records import Group

FORMAT_VERSION = 1
_MAX_EPISODES = 4  # Written for each group.
_MAX_CHARACTERS = 20_000  # Of one message. A longer one loses its middle.
_MAX_STEPS = 40  # Read for the report.


def write_samples(path: Path, groups: Iterable[Group]) -> None:
    """Write the first few episodes of each group to `path`, one JSON line for each."""
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        for group in groups:
            prompt = group.problem.prompt
            opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            for episode in group.episodes[:_MAX_EPISODES]:
                messages = episode.transcript or [*opening, {"role": "assistant", "content": episode.text}]
                record = {
                    "format_version": FORMAT_VERSION,
                    "kind": group.kind,
                    "answer": str(group.problem.answer),
                    "reward": episode.score.reward,
                    "error": episode.score.error,
                    "messages": [{"role": m["role"], "content": _shortened(m["content"])} for m in messages],
                }
                file.write(json.dumps(record) + "\n")


def read_samples(folder: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the samples of evenly spaced steps, including the last, and the names of damaged files.

    Raise UserError if a sample has a newer format version.
    """
    files = list(by_step(folder, ".jsonl").items())
    samples, damaged = [], []
    stride = max(math.ceil(len(files) / _MAX_STEPS), 1)
    for step, path in reversed(files[::-stride]):
        try:
            found = [_parse(line, path) for line in path.read_bytes().splitlines()] if path.is_file() else [None]
        except OSError:
            found = [None]
        samples += [sample | {"step": step} for sample in found if sample]
        if None in found:
            damaged.append(path.name)
    return samples, damaged


def _parse(line: bytes, path: Path) -> dict[str, Any] | None:
    """Return a line's sample with the types that the report's script expects, or None if the line is damaged."""
    try:
        record = json.loads(line)
        check_format_version(path, record["format_version"], FORMAT_VERSION)
        reward = None if record["reward"] is None else float(record["reward"])
        messages = [{"role": str(m["role"]), "content": str(m["content"])} for m in record["messages"]]
        return {name: str(record[name]) for name in ("kind", "answer", "error")} | {
            "reward": reward,
            "messages": messages,
        }
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def _shortened(text: str) -> str:
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
