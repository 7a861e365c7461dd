"""Records to problems: which field is the prompt, and which the answer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megarl.config.schema import DataConfig
from megarl.data.readers import read_records
from megarl.errors import UserError, nearest
from megarl.records import Messages, Problem

_PROMPT_FIELDS = ("prompt", "messages", "question", "problem")
_ANSWER_FIELDS = ("reward_model.ground_truth", "answer", "final_answer", "ground_truth", "metadata.answer")


def read_problems(path: Path, config: DataConfig, needs_answer: bool) -> Iterator[Problem]:
    is_empty = True
    for place, record in read_records(path):
        prompt = _find(record, config.prompt_key, _PROMPT_FIELDS)
        answer = _find(record, config.answer_key, _ANSWER_FIELDS)
        if prompt is None:
            raise _missing_field(place, record, "prompt", config.prompt_key)
        if answer is None and (needs_answer or config.answer_key):
            raise _missing_field(place, record, "answer", config.answer_key)
        source = str(record.get("data_source") or path.stem)
        yield Problem(_as_prompt(prompt, place), _as_answer(answer), source, record.get("extra_info"))
        is_empty = False
    if is_empty:
        raise UserError(f"{path} holds no problems.")


def _find(record: dict[str, Any], named: str | None, usual: tuple[str, ...]) -> Any:
    for key in [named] if named else usual:
        value: Any = record
        for part in [key] if key in record else key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None and value != "" and value != []:
            return value
    return None


def _missing_field(place: str, record: dict[str, Any], what: str, named: str | None) -> UserError:
    if named and record and named not in record:
        return UserError(f"data.{what}_key: {place} has no {named!r}. Did you mean {nearest(named, record)}?")
    fields = ", ".join(record) or "none"
    return UserError(f"{place} has no {what}; its fields are {fields}. Fill it in, or set data.{what}_key.")


def _as_prompt(value: Any, place: str) -> str | Messages:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in ("role", "content"))

    if isinstance(value, str) or (isinstance(value, list) and all(map(is_message, value))):
        return value
    raise UserError(f"{place}: a prompt is text, or a list of messages with a `role` and a `content`.")


def _as_answer(value: Any) -> Any:
    """Numbers become text, and GSM8K's worked solution becomes its last line. Structures stay as they are."""
    if isinstance(value, str):
        _, marker, result = f"\n{value}".rpartition("\n####")
        return result.strip() if marker and "\n" not in result.strip() else value
    return str(value) if isinstance(value, int | float) else value
