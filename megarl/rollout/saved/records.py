"""The record that a saved rollout holds for each row, in either format.

Each record has its own `format_version`, which is the oldest that can hold the row:

1. Token ids, log-probs, the reward and labels. This is assumed where a record gives no version.
2. Adds `fields`, the row's named per-token arrays. Each is `{"dtype": ..., "shape": ..., "values": ...}`, or just the
   nested list of values. A version 1 reader ignores keys that it does not know, so without a new version it would
   train without the fields and not say so. In version 1 `fields` is still such a key, and is ignored.
3. Adds `routes`, the sampler's experts for routing replay, written like a field.
4. Adds `extras`, the further numbers that the reward reported, which an advantage function can read.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megarl.core.errors import UserError
from megarl.core.records import Floats, Group, Ints, Row, Score
from megarl.core.routes import checked_routes
from megarl.models.architecture import Architecture

FORMAT_VERSION = 4  # The newest that can be read.
_VERSION_WITHOUT_FIELDS, _VERSION_WITH_FIELDS, _VERSION_WITH_ROUTES, _VERSION_WITH_EXTRAS = 1, 2, 3, 4
_FIELD_KINDS = "biuf"  # NumPy's codes for booleans, signed and unsigned integers, and floats.


@dataclass(frozen=True)
class SavedRow:
    """One row of a saved rollout."""

    row: Row
    group: int
    episode: int | str | None  # None: the row is an episode by itself.
    score: Score
    kind: str
    answer: str
    source: str = ""


def group_records(group: Group, number: int, first_episode: int, weight_version: int) -> Iterator[dict[str, Any]]:
    """Yield a record for each trained row of group `number`. `weight_version` is that of the weights that it trains."""
    for episode_number, episode in enumerate(group.scored, first_episode):
        for row in episode.rows:
            oldest_version = weight_version if row.versions is None else int(row.versions.min(initial=weight_version))
            record = {
                "format_version": _VERSION_WITH_FIELDS if row.fields else _VERSION_WITHOUT_FIELDS,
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
                "weight_version": oldest_version,
                "prompt_ids": row.prompt_ids,
                "output_ids": row.output_ids,
                "logprobs": row.logprobs,
            }
            if row.versions is not None and (row.versions != row.versions[:1]).any():
                record["weight_versions"] = row.versions
            if episode.transcript and row is episode.rows[-1]:
                record["transcript"] = episode.transcript
            if row.fields:
                record["fields"] = {name: _array_record(array) for name, array in row.fields.items()}
            if row.routes is not None:
                record |= {"format_version": _VERSION_WITH_ROUTES, "routes": _array_record(row.routes)}
            if episode.score.extras:
                record |= {"format_version": _VERSION_WITH_EXTRAS, "extras": _as_floats(episode.score.extras)}
            yield record


def _as_floats(extras: dict[str, Any]) -> dict[str, float]:
    """An environment may have put NumPy's numbers into its score."""
    return {str(name): float(value) for name, value in extras.items()}


def _array_record(array: NDArray[Any]) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": array.shape, "values": array}


type Parse = Callable[[dict[str, Any], str], SavedRow]  # Takes a record, and its place for error messages.


@dataclass(frozen=True)
class RowParser:
    """Checks records against the model that trains on them, and turns them into rows."""

    model: Architecture
    correct_at: float  # Where a record lacks `correct`, a reward of at least this is correct.
    reads_routes: bool = False  # Every record must have routes. Otherwise they are ignored.
    needs_reward: bool = True  # If not, a record without one has a reward of 0.

    def __call__(self, values: dict[str, Any], place: str) -> SavedRow:
        """Return the row of the record at `place`, or raise a UserError that names that place."""
        record = _Record(values, place)
        version = record.typed("format_version", (int, type(None)), "a whole number") or 1
        if version > FORMAT_VERSION:
            raise UserError(
                f"{place} has format version {version}; this megarl reads {FORMAT_VERSION}. Upgrade megarl."
            )
        prompt, output = (record.token_ids(key, self.model.vocabulary) for key in ("prompt_ids", "output_ids"))
        if not len(prompt):
            raise UserError(f"{place}: `prompt_ids` is empty, so nothing predicts the first output token.")
        if (length := len(prompt) + len(output)) > self.model.context:
            raise UserError(
                f"{place}: the row has {length} tokens, and the model's context has {self.model.context}. Remove the "
                "row, or set model.path to the model that sampled it."
            )
        logprobs, has_reward = record.logprobs(len(output)), values.get("reward") is not None
        score = record.score(self.correct_at) if has_reward or self.needs_reward else Score(0.0)
        if version >= _VERSION_WITH_EXTRAS:
            score = replace(score, extras=record.extras())
        fields = record.fields(len(output)) if version >= _VERSION_WITH_FIELDS else {}
        routes = record.routes(self.model, length - 1) if self.reads_routes else None
        return SavedRow(
            Row(prompt, output, logprobs, bool(record.values.get("truncated")), fields=fields, routes=routes),
            record.typed("group", (int,), "a whole number"),
            record.typed("episode", (int, str, type(None)), "a whole number or text"),
            score,
            str(record.values.get("kind") or ""),
            str(record.values.get("answer")),
            str(record.values.get("source") or ""),
        )


@dataclass(frozen=True)
class _Record:
    """A record as it was read. Each method returns a checked value, or raises a UserError that names its place."""

    values: dict[str, Any]
    place: str

    def typed(self, key: str, types: tuple[type, ...], expected: str) -> Any:
        value = self.values.get(key)
        if type(value) not in types:
            found = "and is missing" if value is None else f"not {str(value)[:40]!r}"
            raise UserError(f"{self.place}: `{key}` must be {expected}, {found}.")
        return value

    def token_ids(self, key: str, vocabulary: int) -> Ints:
        ids = _numbers(self.typed(key, (list, np.ndarray), "a list of token ids"), kinds="iu")
        if ids is None or not ((ids >= 0) & (ids < vocabulary)).all():
            raise UserError(f"{self.place}: `{key}` must be ids below {vocabulary}. Is it another model's?")
        return np.array(ids, np.int32)

    def score(self, correct_at: float) -> Score:
        reward = self.typed("reward", (int, float), "a number")
        if not math.isfinite(reward):
            raise UserError(f"{self.place}: `reward` must be finite, not {reward}.")
        correct = bool(self.values.get("correct", reward >= correct_at))
        return Score(float(reward), correct, "timeout" if self.values.get("status") == "timeout" else "ok")

    def extras(self) -> dict[str, float]:
        extras = self.typed("extras", (dict, type(None)), "an object with a number for each name") or {}
        if not set(map(type, extras.values())) <= {int, float, bool}:
            raise UserError(f"{self.place}: `extras` must hold a number for each name.")
        return {name: float(value) for name, value in extras.items()}

    def logprobs(self, tokens: int) -> Floats | None:
        saved = self.typed("logprobs", (list, np.ndarray, type(None)), "a list of numbers")
        if saved is None:
            return None
        logprobs = _numbers(saved, kinds="iuf")
        if logprobs is None or len(logprobs) != tokens or not np.isfinite(logprobs).all():
            raise UserError(f"{self.place}: `logprobs` must hold a number for each of `output_ids`.")
        return np.array(logprobs, np.float32)

    def fields(self, tokens: int) -> dict[str, NDArray[Any]]:
        fields = self.typed("fields", (dict, type(None)), "an object with an array for each name") or {}
        return {name: self._field(name, saved, tokens) for name, saved in fields.items()}

    def routes(self, model: Architecture, tokens: int) -> Ints:
        assert model.experts
        if (saved := self.values.get("routes")) is None:
            raise UserError(
                f"{self.place} has no `routes`, which a run saves only if it replays them. "
                "Set train.routing_replay=false."
            )
        routes, count = _array(saved), model.experts.count
        shape = tokens, len(model.expert_layers), model.experts.per_token
        if routes is not None and not routes.size and not tokens:  # An empty list has no shape.
            routes = np.zeros(shape, int)
        if routes is not None:
            routes = checked_routes(routes, count) if routes.dtype.kind in "iu" and routes.shape == shape else None
        if routes is None:
            raise UserError(
                f"{self.place}: `routes` must have the shape {list(shape)}: for each token but the last, and each "
                f"layer with experts, different whole numbers below {count}. Is it another model's?"
            )
        return routes

    def _field(self, name: str, saved: Any, tokens: int) -> NDArray[Any]:
        array = _array(saved)
        if array is None or array.shape[:1] != (tokens,):
            raise UserError(
                f"{self.place}: `fields.{name}` must be an array of numbers with an entry for each of `output_ids`."
            )
        return array


def _array(saved: Any) -> NDArray[Any] | None:
    """Return the array that `_array_record` wrote or that nested lists hold, or None unless it is one of numbers."""
    try:
        array = np.array(saved["values"] if isinstance(saved, dict) else saved)
        if array.dtype.kind in _FIELD_KINDS and isinstance(saved, dict):
            array = np.array(saved["values"], saved["dtype"]).reshape(saved["shape"])
    except (KeyError, OverflowError, TypeError, ValueError):
        return None
    return array if array.dtype.kind in _FIELD_KINDS else None


def _numbers(values: list[Any] | NDArray[Any], kinds: str) -> NDArray[Any] | None:
    """Return a list as an array, or None unless it holds only numbers whose NumPy kind is among `kinds`."""
    if isinstance(values, list) and not set(map(type, values)) <= {int, float}:  # NumPy would take True for 1.
        return None
    array = np.asarray(values) if len(values) else np.zeros(0, int)
    return array if array.dtype.kind in kinds else None
