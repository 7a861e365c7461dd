"""Storing a few episodes of each step as text in `samples/`, and reading them back for the report.

A file has one JSON line for each episode. Version 1 holds the first four episodes of one group of each kind. Version 2
holds the best and the worst of several groups, and adds `group`, `source` and `group_rewards`.
"""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megarl.core.files import atomic_write, by_step, check_format_version
from megarl.core.records import Episode, Group, Messages

FORMAT_VERSION = 2
_MAX_MESSAGE_CHARACTERS = 20_000  # A longer message loses its middle.
_MAX_EPISODE_CHARACTERS = 60_000  # In a longer episode, the longest messages lose more.
_MIN_MESSAGE_CHARACTERS = 200
_MAX_STEPS = 40  # Read for the report.
_MAX_BYTES = 2_000_000  # Fewer steps are read if they would hold more than about this.


def write_samples(path: Path, groups: Iterable[Group]) -> None:
    """Write each group's best and worst episode to `path`, and one that failed, if any did."""
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        for number, group in enumerate(groups):
            prompt = group.problem.prompt
            opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            for episode in _extremes(group):
                messages = episode.transcript or [*opening, {"role": "assistant", "content": episode.text}]
                record = {
                    "format_version": FORMAT_VERSION,
                    "group": number,
                    "kind": group.kind,
                    "source": group.problem.source,
                    "answer": "" if group.problem.answer is None else _shortened(str(group.problem.answer)),
                    "group_rewards": [each.score.reward for each in group.episodes],
                    "reward": episode.score.reward,
                    "error": _shortened(episode.score.error),
                    "messages": _as_text(messages),
                }
                file.write(json.dumps(record) + "\n")


def read_samples(folder: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the groups of evenly spaced steps, including the first and the last, and the names of damaged files.

    A group's episodes go from the best to the worst, and then come the failed. Raise UserError if a sample has a newer
    format version.
    """
    groups: dict[tuple[int, int, str], dict[str, Any]] = {}
    damaged = []
    for step, path in _evenly_spaced(by_step(folder, ".jsonl")):
        try:
            found = [_parse(line, path) for line in path.read_bytes().splitlines()] if path.is_file() else [None]
        except OSError:
            found = [None]
        for group, episode in filter(None, found):
            key = step, group["number"], group["kind"]
            groups.setdefault(key, group | {"step": step, "episodes": []})["episodes"].append(episode)
        if None in found:
            damaged.append(path.name)
    for group in groups.values():
        group["episodes"].sort(key=lambda episode: math.inf if episode["reward"] is None else -episode["reward"])
    return list(groups.values()), damaged


def _extremes(group: Group) -> list[Episode]:
    ranked = sorted(group.scored, key=lambda episode: -(episode.score.reward or 0))
    failed = [episode for episode in group.episodes if episode.score.reward is None]
    return ranked[:1] + ranked[1:][-1:] + failed[:1]


def _as_text(messages: Messages) -> list[dict[str, str]]:
    """Return each message's role and text, shortened to fit the limits."""
    texts, limit = [_message_text(message) for message in messages], _MAX_MESSAGE_CHARACTERS
    while limit > _MIN_MESSAGE_CHARACTERS and sum(min(len(text), limit) for text in texts) > _MAX_EPISODE_CHARACTERS:
        limit = limit * 3 // 4
    return [{"role": m["role"], "content": _shortened(text, limit)} for m, text in zip(messages, texts, strict=True)]


def _message_text(message: dict[str, Any]) -> str:
    """Return the reasoning, the content and the tool calls of a message in OpenAI's format."""
    content = message.get("content")
    parts = [message.get("reasoning_content"), *(content if isinstance(content, list) else [content])]
    parts = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
    parts += map(_call_text, message.get("tool_calls") or ())
    return "\n".join(_as_string(part) for part in parts if part)


def _call_text(call: Any) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{name}({_as_string(arguments)})"
    return _as_string(call)


def _as_string(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _shortened(text: str, limit: int = _MAX_MESSAGE_CHARACTERS) -> str:
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]}\n[...]\n{text[-half:]}"


def _evenly_spaced(files: dict[int, Path]) -> list[tuple[int, Path]]:
    """Return as many of the steps' files as the limits allow, but at least the first and the last."""
    steps = list(files)
    for count in range(min(len(steps), _MAX_STEPS), 2, -1):
        chosen = [steps[round(n * (len(steps) - 1) / (count - 1))] for n in range(count)]
        if sum(_size(files[step]) for step in chosen) <= _MAX_BYTES:
            break
    else:
        chosen = steps[:1] + steps[1:][-1:]
    return [(step, files[step]) for step in chosen]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # Reading it will fail too, and give a note.
        return 0


def _parse(line: bytes, path: Path) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Return a line's group and episode with the types that the report's script expects, or None if it is damaged."""
    try:
        record = json.loads(line)
        check_format_version(path, record["format_version"], FORMAT_VERSION)
        group = {
            "number": int(record.get("group", 0)),
            "kind": str(record["kind"]),
            "source": str(record.get("source", "")),
            "answer": str(record["answer"]),
            "rewards": [*map(_reward, record.get("group_rewards", ()))],
        }
        messages = [{"role": str(m["role"]), "content": str(m["content"])} for m in record["messages"]]
        return group, {"reward": _reward(record["reward"]), "error": str(record["error"]), "messages": messages}
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def _reward(value: Any) -> float | None:
    return None if value is None else float(value)
