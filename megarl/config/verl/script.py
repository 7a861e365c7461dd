"""The settings of one verl run: what its script gives, checked against the key table, over its release's defaults."""

import json
import math
from types import NoneType
from typing import Any, get_args

from megarl.config.verl.dotted import insert
from megarl.config.verl.keys import ACTOR, KEYS, current_name, table_key
from megarl.config.verl.releases import Release
from megarl.core.redaction import HIDDEN, SECRET_NAME, redact_url

_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


class Script:
    """`script[key]` is the value that verl would use, and `key in script` says whether the script gave it.

    Attributes:
        given: Every value that the script gives, by the key's current name.
        superseded: The overrides that gave way to another name of the same key.
    """

    def __init__(self, values: dict[str, Any], release: Release, problems: list[str]) -> None:
        self.release = release
        self.given: dict[str, Any] = {}
        self.superseded: list[str] = []
        self._spellings: dict[str, str] = {}
        for spelling, value in values.items():
            key = current_name(spelling)
            mapping = table_key(key)
            if mapping and mapping != key:
                insert(self.given.setdefault(mapping, {}), key.removeprefix(f"{mapping}."), value)
                continue
            if value is None and (key != spelling or (key in KEYS and KEYS[key].kind is dict)):
                continue  # verl keeps its former names, and null means that they are not in use.
            try:
                self._add(key, spelling, _converted(key, value) if key in KEYS else value)
            except ValueError as error:
                problems.append(f"{spelling} {error}")

    def _add(self, key: str, spelling: str, value: Any) -> None:
        """Record a value. Of two names for one key, a name that only repeats the default gives way."""
        if key in self:
            default = KEYS[key].default if key in KEYS else None
            if value in (default, self.given[key]):
                self.superseded.append(_override(spelling, value))
                return
            if self.given[key] != default:
                raise ValueError(f"contradicts {self.show(key)}, which is another name for it. Remove one.")
            self.superseded.append(self.show(key))
        self.given[key], self._spellings[key] = value, spelling

    def __contains__(self, key: str) -> bool:
        return key in self.given

    def __getitem__(self, key: str) -> Any:
        return self.given.get(key, self.release.defaults.get(key, KEYS[key].default))

    def spelling(self, key: str) -> str:
        """Return a key as the script wrote it."""
        return self._spellings.get(key, key)

    def show(self, key: str) -> str:
        """Return `key=value` on one line, for a message or a comment."""
        return _override(self.spelling(key), self.given[key] if key in self else self[key])

    @property
    def uses_megatron(self) -> bool:
        """Whether verl would train with Megatron, and not with FSDP or a back end like it."""
        return "megatron" in (self["model_engine"], self[f"{ACTOR}strategy"])

    @property
    def has_critic(self) -> bool:
        """Whether the advantages come from a critic."""
        return bool(self["algorithm.adv_estimator"] == "gae")


def _override(key: str, value: Any) -> str:
    """Return `key=value` without secrets. Scripts hand their API keys to Ray's workers as `env_vars`."""
    if ".env_vars." in key or SECRET_NAME.search(key.rpartition(".")[2]):
        return f"{key}={HIDDEN}"
    if isinstance(value, dict):
        return f"{key}={{...}}"
    is_plain = isinstance(value, str) and value.isprintable()
    return f"{key}={redact_url(value if is_plain else json.dumps(value, default=str))}"


def _converted(key: str, value: Any) -> Any:
    """Return the value as the key's type, or raise ValueError with the rest of a sentence about the key."""
    kinds = get_args(KEYS[key].kind) or (KEYS[key].kind,)
    if value == "":
        raise ValueError("is empty. Set the shell variable that it comes from, or remove it.")
    if value is None and (NoneType in kinds or KEYS[key].default is None):
        return None
    if bool in kinds and str(value).lower() in ("true", "false", "1", "0"):
        return str(value).lower() in ("true", "1")
    number = _number(value)
    if float in kinds and not math.isnan(number):
        return number
    if int in kinds and number.is_integer():
        return int(number)
    if str in kinds and type(value) in (str, int, float):
        return str(value)
    if list in kinds and isinstance(value, list):
        return value
    expected = " or ".join(_KIND_NAMES[kind] for kind in kinds if kind in _KIND_NAMES) or "a mapping"
    raise ValueError(f"must be {expected}, not {value!r}.")


def _number(value: Any) -> float:
    """Return the number that a value holds, even as text from `oc.env`, and otherwise NaN."""
    try:
        return math.nan if "_" in str(value) else float(str(value))
    except ValueError:
        return math.nan
