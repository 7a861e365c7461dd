"""Fills in `data.template`, the text around a prompt, with the prompt and the record's other fields."""

import json
import re
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

from megarl.core.errors import UserError, nearest
from megarl.core.placeholders import Placeholder, placeholders, split_template
from megarl.core.records import Problem
from megarl.data.fields import ABSENT, ANSWER_FIELDS, CHOICE_FIELDS, field_name, is_blank, lookup
from megarl.data.numbers import number_text


def fill_template(template: str, prompt: str, problem: Problem) -> str:
    """Return the template with `prompt` in place of `{prompt}`, and the problem's fields in place of their names."""
    texts = []
    for part in split_template(template):
        if isinstance(part, str):
            texts.append(part)
        elif part.name == "prompt":
            texts.append(prompt)
        else:
            text = field_text(part, problem.extra_info or {}, "this problem")
            texts.append(part.written if text is None else text)
    return "".join(texts)


def named_fields(template: str, answer_key: str | None) -> list[Placeholder]:
    """Return the placeholders besides `{prompt}`. Refuse one that would give the answer away by accident."""
    named = []
    for placeholder in placeholders(template):
        if not _names_answer(placeholder, answer_key):
            named.append(placeholder)
        elif not placeholder.may_be_text:
            written = placeholder.written
            raise UserError(
                f"data.template: {written} would put each row's answer into its prompt. For the text {written}, "
                f"write {{{written}}}. To show the answer on purpose, write {{row.{placeholder.name}}}."
            )
    return [placeholder for placeholder in named if placeholder.name != "prompt"]


def field_text(placeholder: Placeholder, extra_info: dict[str, Any], place: str) -> str | None:
    """Return the text of the field that a placeholder names, or None if the placeholder is itself text."""
    name, written = placeholder.name, placeholder.written
    value = ABSENT if _names_answer(placeholder, None) else lookup(extra_info, name.removeprefix("extra_info."))
    if value is not ABSENT:
        is_choices = field_name(name.rpartition(".")[2]) in CHOICE_FIELDS
        return _choices_text(value) if is_choices else value_text(value)
    if placeholder.may_be_text:
        return None
    raise UserError(
        f"data.template names {written}, and {place} has no such field. "
        f"Did you mean {{{nearest(name, [*extra_info, 'prompt'])}}}? For the text {written}, write {{{written}}}."
    )


def _names_answer(placeholder: Placeholder, answer_key: str | None) -> bool:
    """Return whether a placeholder names the answer, perhaps by accident.

    Instructions often say `Answer: {answer}` to show a format. A dotted name is always meant as a field.
    """
    if placeholder.is_explicit or "." in placeholder.name:
        return False
    return field_name(placeholder.name) in (*ANSWER_FIELDS, field_name(answer_key or ""))


def _choices_text(choices: Any) -> str:
    """Write one choice on each line, after its letter."""
    match choices:
        case {"label": [*labels], "text": [*texts]} if len(labels) == len(texts):  # ARC and CommonsenseQA.
            pairs = list(zip(labels, texts, strict=True))
        case dict():
            pairs = [(label, text) for label, text in choices.items() if text is not None]
        case [*items] if all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in items):
            pairs = [(item["label"], item["text"]) for item in items]
        case [*texts] if len(texts) <= len(ascii_uppercase) and not _are_lettered(texts):
            pairs = list(zip(ascii_uppercase, texts, strict=False))
        case _:
            return value_text(choices)
    return "\n".join(f"{label}. {value_text(text)}" for label, text in pairs)


def _are_lettered(texts: list[Any]) -> bool:
    """Return whether the choices start with their own letters in order, as in `A) 8` or `(a) 8`."""
    pairs = zip(ascii_uppercase, texts, strict=False)
    return all(re.match(rf"\(?{letter} ?[.):]", str(text), re.IGNORECASE) for letter, text in pairs)


def value_text(value: Any) -> str:
    """Return a field's value as a person would write it."""
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, int | float | Decimal):
        return number_text(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
