"""The format of saved rollouts: one row a line, in training order."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from megarl.core.errors import UserError
from megarl.core.records import Group, Ints, Row, Score
from megarl.data.reading.readers import parse_json_line
from megarl.models.architecture import Architecture

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SavedRow:
    row: Row
    group: int
    episode: int | str | None  # None: the row is an episode by itself.
    score: Score
    kind: str
    answer: str


def group_lines(group: Group, number: int, first_episode: int, weight_version: int) -> Iterator[str]:
    for episode_number, episode in enumerate(group.scored, first_episode):
        for row in episode.rows:
            record = {
                "format_version": FORMAT_VERSION,
                "group": number,
                "episode": episode_number,
                "reward": episode.score.reward,
                "correct": episode.score.correct,
                "status": episode.score.status,
                "kind": group.kind,
                "source": group.problem.source,
                "answer": group.problem.answer,
                "response": episode.text,
                "truncated": row.truncated,
                "weight_version": weight_version
                if row.versions is None
                else int(row.versions.min(initial=weight_version)),
                "prompt_ids": row.prompt_ids.tolist(),
                "output_ids": row.output_ids.tolist(),
                "logprobs": None if row.logprobs is None else row.logprobs.tolist(),
            }
            if row.versions is not None and len(set(row.versions)) > 1:
                record["weight_versions"] = row.versions.tolist()
            if episode.transcript and row is episode.rows[-1]:
                record["transcript"] = episode.transcript
            yield json.dumps(record, default=str) + "\n"


def parse_line(line: bytes, place: str, model: Architecture, correct_at: float) -> SavedRow:
    record = parse_json_line(line, place)

    def field(name: str, kinds: tuple[type, ...], expected: str) -> Any:
        value = record.get(name)
        if type(value) not in kinds:
            found = "and is missing" if value is None else f"not {str(value)[:40]!r}"
            raise UserError(f"{place}: `{name}` must be {expected}, {found}.")
        return value

    def ids(name: str) -> Ints:
        values = field(name, (list,), "a list of token ids")
        if not all(type(i) is int and 0 <= i < model.vocabulary for i in values):
            raise UserError(f"{place}: `{name}` must be ids below {model.vocabulary}. Is it another model's?")
        return np.array(values, np.int32)

    version = field("format_version", (int, type(None)), "a whole number") or 1
    if version > FORMAT_VERSION:
        raise UserError(f"{place} has format version {version}; this megarl reads {FORMAT_VERSION}. Upgrade megarl.")
    prompt, output = ids("prompt_ids"), ids("output_ids")
    if not len(prompt):
        raise UserError(f"{place}: `prompt_ids` is empty, so nothing predicts the first output token.")
    if (length := len(prompt) + len(output)) > model.context:
        raise UserError(
            f"{place}: the row has {length} tokens, and the model's context has {model.context}. Remove the row, or "
            "set model.path to the model that sampled it."
        )
    reward = field("reward", (int, float), "a number")
    if not math.isfinite(reward):
        raise UserError(f"{place}: `reward` must be finite, not {reward}.")
    logprobs = field("logprobs", (list, type(None)), "a list of numbers")
    if logprobs is not None:
        if len(logprobs) != len(output) or not all(type(x) in (int, float) and math.isfinite(x) for x in logprobs):
            raise UserError(f"{place}: `logprobs` must hold a number for each of `output_ids`.")
        logprobs = np.array(logprobs, np.float32)
    return SavedRow(
        Row(prompt, output, logprobs, bool(record.get("truncated"))),
        field("group", (int,), "a whole number"),
        field("episode", (int, str, type(None)), "a whole number or text"),
        Score(
            float(reward),
            bool(record.get("correct", reward >= correct_at)),
            "timeout" if record.get("status") == "timeout" else "ok",
        ),
        str(record.get("kind") or ""),
        str(record.get("answer")),
    )
