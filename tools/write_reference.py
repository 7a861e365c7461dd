"""Generates the tables of docs/configuration.md, metrics.md and verl.md from the source. `make docs` runs it."""

import inspect
import json
import re
from pathlib import Path

from megarl.config.aliases import ACPO_SWITCH, ALIASES, COUNTERPARTS
from megarl.config.methods import ADVANTAGES, METHODS, OBJECTIVES
from megarl.config.values import SECTIONS, SETTINGS, describe
from megarl.tracking.metric_reference import METRIC_SECTIONS

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"


def table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table, with a blank line before it."""
    lines = [f"| {' | '.join(cells)} |\n" for cells in [header, *rows]]
    return "\n" + lines[0] + "|---" * len(header) + "|\n" + "".join(lines[1:])


def settings() -> str:
    """Return the config reference: a heading, an introduction and a table for each section."""
    text = ""
    for name, section in SECTIONS.items():
        rows = [_setting_row(key) for key in SETTINGS if key.startswith(f"{name}.")]
        text += f"\n## {name}\n\n{inspect.getdoc(section)}\n" + table(["Key", "Default", "Takes", "Meaning"], rows)
        if name == "algorithm":
            text += _built_in_methods()
    return text + "\n## tasks\n\nEach [task](tasks.md) has a name, a `weight`, and its own values for many keys.\n"


def _setting_row(key: str) -> list[str]:
    setting = SETTINGS[key]
    default = json.dumps(getattr(SECTIONS[key.split(".")[0]](), setting.name)).strip('"')
    each = "each " if describe(setting.type).startswith("a list") else ""
    bounds = [f"{each}{name.replace('_', ' ')} {bound}" for name, bound in setting.metadata["bounds"].items()]
    takes = "; ".join([describe(setting.type), *bounds])
    return [f"`{key}`", default and f"`{default}`", takes, setting.metadata["doc"]]


def _built_in_methods() -> str:
    methods = []
    for name, method in METHODS.items():
        changes = [
            f"`{section}.{key}={value}`" for section, keys in method.defaults.items() for key, value in keys.items()
        ]
        methods.append([f"`{name}`", method.help, ", ".join(changes) or "None"])
    objectives = [[f"`{name}`", entry.help] for name, entry in OBJECTIVES.items()]
    advantages = [[f"`{name}`", entry.help] for name, entry in ADVANTAGES.items()]
    return (
        table(["`algorithm.name`", "Meaning", "Changed defaults"], methods)
        + table(["`algorithm.objective`", "Meaning"], objectives)
        + table(["`algorithm.advantage`", "Meaning"], advantages)
    )


def metrics() -> str:
    """Return the metric reference: a heading and a table for each topic."""
    header = ["Name", "Meaning", "Unit", "When"]
    return "".join(
        f"\n## {heading}\n" + table(header, [[f"`{name}`", *metric] for name, metric in section.items()])
        for heading, section in METRIC_SECTIONS.items()
    )


def verl_keys() -> str:
    """Return the table of verl's keys and their equivalents."""
    accepted = {ACPO_SWITCH: "algorithm.objective", **ALIASES}
    rows = [[f"`{key}`", f"`{ours}`", "Accepted"] for key, ours in accepted.items()]
    for key, ours in COUNTERPARTS.items():
        rows.append([f"`{key}`", re.sub(r"[a-z]+\.[a-z_=]+", r"`\g<0>`", ours), "Refused"])
    return table(["verl", "megarl", "As an override"], rows)


def pages() -> dict[Path, str]:
    """Return each page's new text. What comes before `MARK` is written by hand, and is kept."""
    tables = {DOCS / "configuration.md": settings(), DOCS / "metrics.md": metrics(), DOCS / "verl.md": verl_keys()}
    return {path: path.read_text().partition(MARK)[0] + MARK + generated for path, generated in tables.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
