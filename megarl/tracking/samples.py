"""A few episodes of each step, as text, for people and the report."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megarl.core.files import atomic_write, by_step
from megarl.core.records import Group

FORMAT_VERSION = 1
_EPISODES, _STEPS, _CHARACTERS = 4, 40, 20_000


def write_samples(path: Path, groups: Iterable[Group]) -> None:
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        for group in groups:
            prompt = group.problem.prompt
            opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            for episode in group.episodes[:_EPISODES]:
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
    """From steps that are evenly spread, the last among them. Also returns the names of the files that are damaged."""
    files = list(by_step(folder, ".jsonl").items())
    samples, damaged = [], []
    for step, path in files[:: -max(-(-len(files) // _STEPS), 1)][::-1]:
        try:
            found = [_parse(line) for line in path.read_bytes().splitlines()] if path.is_file() else [None]
        except OSError:
            found = [None]
        samples += [sample | {"step": step} for sample in found if sample]
        if None in found:
            damaged.append(path.name)
    return samples, damaged


def _parse(line: bytes) -> dict[str, Any] | None:
    """Only what the report's script can show."""
    try:
        record = json.loads(line)
        if record["format_version"] > FORMAT_VERSION:
            return None
        reward = None if record["reward"] is None else float(record["reward"])
        messages = [{"role": str(m["role"]), "content": str(m["content"])} for m in record["messages"]]
        return {name: str(record[name]) for name in ("kind", "answer", "error")} | {
            "reward": reward,
            "messages": messages,
        }
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS // 2]}\n[...]\n{text[-_CHARACTERS // 2 :]}"
