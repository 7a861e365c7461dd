"""Generates the tables of docs/configuration.md, metrics.md and verl.md from the source. `make docs` runs it."""

import inspect
import json
from pathlib import Path

from megarl.config.aliases import ACPO_SWITCH, ALIASES
from megarl.config.methods import ADVANTAGES, METHODS, OBJECTIVES
from megarl.config.values import SECTIONS, SETTINGS, describe
from megarl.config.verl.keys import ACTOR, MEGATRON, MODEL, OTHER_NAMES, ROLLOUT, TOPICS, TRANSFORMER
from megarl.config.verl.other_keys import HARMLESS, UNSUPPORTED
from megarl.tracking.metric_reference import METRIC_SECTIONS

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"
_VERL_SECTIONS = (
    "", "data.", MODEL, ACTOR, "*.optim.", MEGATRON, TRANSFORMER, ROLLOUT, "algorithm.", "critic.", "trainer.",
)  # fmt: skip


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
    """Return the tables of the keys that `megarl from-verl` knows, and of those that `megarl train` takes too."""
    text = ""
    for topic, keys in TOPICS.items():
        rows = [[_verl_key(key), _verl_default(entry.default), entry.becomes] for key, entry in keys.items()]
        text += f"\n### {topic}\n" + table(["Key", "Default", "In megarl"], rows)
    names = [[_verl_key(other), _verl_key(name)] for other, name in OTHER_NAMES.items()]
    text += "\n### Other names\n" + table(["Key", "Is read as"], names)
    lacking: dict[str, list[str]] = {}
    for key, feature in UNSUPPORTED.items():
        off = " or ".join(map(_verl_default, feature.off))
        lacking.setdefault(feature.reason, []).append(_verl_key(key) + (off and f" ({off})"))
    text += "\n### Refused when in use\n\nEach key is accepted at `null`, and at the value in parentheses.\n"
    text += table(["Keys", "Reason"], [[", ".join(keys), reason] for reason, keys in lacking.items()])
    below: dict[str, list[str]] = {}
    for key in HARMLESS:
        section = max((start for start in _VERL_SECTIONS if key.startswith(start)), key=len)
        below.setdefault(section, []).append(f"`{key.removeprefix(section)}`")
    rows = [[_verl_key(start) if start else "The top", ", ".join(keys)] for start, keys in below.items()]
    text += "\n### Kept as comments\n" + table(["Under", "Keys"], rows)
    accepted = [[_verl_key(key), f"`{ours}`"] for key, ours in {ACPO_SWITCH: "algorithm.objective", **ALIASES}.items()]
    text += "\n### Also overrides of `megarl train`\n\nThese set one key each, and bring none of verl's defaults.\n"
    return text + table(["Key", "Sets"], accepted)


def _verl_key(key: str) -> str:
    return f"`{key.replace('actor_rollout_ref.', '…')}`"


def _verl_default(value: object) -> str:
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def pages() -> dict[Path, str]:
    """Return each page's new text. What comes before `MARK` is written by hand, and is kept."""
    tables = {DOCS / "configuration.md": settings(), DOCS / "metrics.md": metrics(), DOCS / "verl.md": verl_keys()}
    return {path: path.read_text().partition(MARK)[0] + MARK + generated for path, generated in tables.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
