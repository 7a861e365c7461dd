"""Keeps a row's answer from `agent.command`, whose tools could otherwise show it to the policy."""

from typing import Any

from megarl.config.schema import Config
from megarl.data.fields import ANSWER_FIELDS, SOLUTION_FIELDS, field_name
from megarl.rewards.code.suites import TEST_FIELDS

_ANSWER_NAMES = {name.rpartition(".")[2] for name in (*ANSWER_FIELDS, *SOLUTION_FIELDS)} | {"answers", "solutions"}
_CODE_NAMES = {*TEST_FIELDS, "code"}


def without_answers(fields: dict[str, Any], config: Config) -> dict[str, Any]:
    """Return a row's other fields without those, at any depth, that are named like an answer or hold its tests."""
    hidden = _ANSWER_NAMES | (_CODE_NAMES if "code" in config.reward.built_in_names else set())
    return {
        name: without_answers(value, config) if isinstance(value, dict) else value
        for name, value in fields.items()
        if field_name(str(name)) not in hidden
    }
