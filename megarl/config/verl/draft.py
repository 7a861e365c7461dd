"""The megarl config that a translation builds, with the origin of each value, and its text as YAML."""

import textwrap
from dataclasses import asdict
from typing import Any, NamedTuple

from megarl.config.methods import METHODS
from megarl.config.schema import Config
from megarl.config.show import tree_to_yaml
from megarl.config.values import checked_value
from megarl.config.verl.script import Script
from megarl.core.errors import UserError
from megarl.core.printable import printable

_WIDTH = 120


class Setting(NamedTuple):
    """A value for one of megarl's keys, and the keys in the script that it follows from."""

    value: Any
    sources: list[str]


class Draft:
    """Collects the settings, the warnings and the problems of one translation."""

    def __init__(self, script: Script, problems: list[str]) -> None:
        self.script, self.problems = script, problems
        self.settings: dict[str, Setting] = {}
        self.warnings: list[str] = []
        self._refused: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        return self.settings[key].value if key in self.settings else None

    def set(self, key: str, value: Any, *sources: str) -> None:
        """Set megarl's `key` to a value that follows from these keys of verl, or from their defaults."""
        self.settings[key] = Setting(value, [source for source in sources if source in self.script])

    def copy(self, key: str, source: str) -> None:
        """Set megarl's `key` to the value of verl's `source`, which means the same."""
        self.set(key, self.script[source], source)

    def copy_if_given(self, key: str, source: str) -> None:
        """Copy a value that does not change the result, so that verl's default need not replace megarl's."""
        if source in self.script and self.script[source] is not None:
            self.copy(key, source)

    def refuse(self, source: str, reason: str) -> None:
        """Record that the value of verl's `source` would change the result and has no equivalent."""
        self._refused.add(source)
        if source in self.script:
            self.problems.append(f"{self.script.show(source)}: {reason}.")
        # The default also stands in for a value that could not be read, which is already listed.
        elif not any(problem.startswith((f"{source} ", f"{source}:")) for problem in self.problems):
            default = f"{self.script.show(source)} (the default of verl {self.script.release.name})"
            self.problems.append(f"{default}: {reason}.")

    def refuse_invalid_values(self) -> None:
        """Refuse the origin of each value that megarl's key does not take, unless it is refused already."""
        for key, (value, sources) in self.settings.items():
            if sources and self._refused.isdisjoint(sources):
                try:
                    checked_value(key, value)
                except UserError as error:
                    self.refuse(sources[0], f"megarl's {str(error).removesuffix('.')}")

    def warn(self, text: str) -> None:
        """Record a difference from verl that the user should know of before training."""
        self.warnings.append(text)

    def to_yaml(self, heading: str, comments: dict[str, list[str]]) -> str:
        """Return the config's text. `comments` has lists of lines for its end, by their headings."""
        lines = _comment(heading)
        for warning in self.warnings:
            lines += ["#", *_comment(f"Warning: {warning}")]
        for section, defaults in self._defaults().items():
            body = [line for name, default in defaults.items() for line in self._lines(section, name, default)]
            lines += ["", f"{section}:", *body] if body else []
        for title, entries in comments.items():
            lines += ["", *_comment(title), *(f"#   {printable(entry)}" for entry in entries)] if entries else []
        return "\n".join(lines) + "\n"

    def _defaults(self) -> dict[str, dict[str, Any]]:
        """Return the values that megarl would use for keys that the file leaves out."""
        changed = METHODS[self["algorithm.name"]].defaults
        return {section: values | changed.get(section, {}) for section, values in asdict(Config()).items()}

    def _lines(self, section: str, name: str, default: Any) -> list[str]:
        """Return one setting's lines. A value is left out if the script does not give it and both defaults agree."""
        setting = self.settings.get(f"{section}.{name}")
        if setting is None or (not setting.sources and setting.value == default):
            return []
        _, *lines = tree_to_yaml({section: {name: setting.value}}).removesuffix("\n").split("\n")
        sources = [self.script.spelling(key).removeprefix("actor_rollout_ref.") for key in setting.sources]
        origin = ", ".join(sources) or "verl's default"
        return [f"{lines[0]}  # {origin}"] if len(lines) == 1 else [f"  # {origin}", *lines]


def _comment(text: str) -> list[str]:
    lines = textwrap.wrap(printable(" ".join(text.split())), _WIDTH - 2, break_on_hyphens=False)
    return [f"# {line}" for line in lines]
