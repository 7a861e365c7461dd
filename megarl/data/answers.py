"""Extracts a record's gold answer, and the worked solution that it may be part of."""

from decimal import Decimal
from typing import Any

from megarl.data.boxed import last_boxed
from megarl.data.numbers import number_text


def as_answer(value: Any) -> Any:
    """Normalize a gold answer: write a number as text, unwrap a list of one, and take what follows GSM8K's `####`."""
    if isinstance(value, str):
        result = _result_line(value) if "####" in value else None
        return value if result is None else result
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | int | float | Decimal):
        return as_answer(value[0])
    return number_text(value) if isinstance(value, int | float | Decimal) else value


def answer_in_reply(reply: str) -> str | None:
    """Return the answer that a chat's closing message gives in a box or after `####`."""
    return last_boxed(reply) or _result_line(reply) or None


def worked_solution(answer: Any, solution: Any, raw_answer: Any, extra_info: dict[str, Any]) -> str | None:
    """Return a solution that is more than the answer. GSM8K's is in `answer`, which verl moves to `extra_info`."""
    if isinstance(solution, str) and solution.strip() != answer:
        return solution
    for text in (raw_answer, extra_info.get("answer")):
        if isinstance(text, str) and "\n####" in text and _result_line(text) is not None:
            return text
    return None


def _result_line(text: str) -> str | None:
    """Return what follows `####` if it starts the last line."""
    _, marker, result = f"\n{text}".rpartition("\n####")
    return result.strip() if marker and "\n" not in result.strip() else None
