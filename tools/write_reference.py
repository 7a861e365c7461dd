"""Writes docs/configuration.md and docs/metrics.md from the source. `make docs` runs it."""

import json
import re
from pathlib import Path

from megarl.config.aliases import ACPO_SWITCH, ALIASES, COUNTERPARTS
from megarl.config.values import SECTIONS, SETTINGS, describe
from megarl.tracking.metric_reference import METRIC_SECTIONS, METRICS

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"


def settings() -> str:
    lines = []
    for section in SECTIONS:
        lines += ["", f"## {section}", "", "| Key | Default | Takes | Meaning |", "|---|---|---|---|"]
        for key, setting in SETTINGS.items():
            if key.startswith(f"{section}."):
                default = json.dumps(getattr(SECTIONS[section](), setting.name)).strip('"')
                bounds = [f"{name.replace('_', ' ')} {bound}" for name, bound in setting.metadata["bounds"].items()]
                takes = "; ".join([describe(setting.type), *bounds])
                lines.append(f"| `{key}` | {default and f'`{default}`'} | {takes} | {setting.metadata['doc']} |")
    return "\n".join(lines) + "\n"


def metrics() -> str:
    lines = []
    for heading, names in METRIC_SECTIONS.items():
        lines += ["", f"## {heading}", "", "| Name | Meaning |", "|---|---|"]
        lines += [f"| `{name}` | {METRICS[name]} |" for name in names]
    return "\n".join(lines) + "\n"


def verl_keys() -> str:
    works = {ACPO_SWITCH: "algorithm.objective", **ALIASES}
    rows = [f"| `{key}` | `{ours}` | Works as it is |\n" for key, ours in works.items()]
    rows += [
        f"| `{key}` | {re.sub(r'[a-z]+\.[a-z_=]+', lambda name: f'`{name[0]}`', ours)} | An error |\n"
        for key, ours in COUNTERPARTS.items()
    ]
    return "\n| verl | megarl | As an override |\n|---|---|---|\n" + "".join(rows)


def pages() -> dict[Path, str]:
    tables = {DOCS / "configuration.md": settings(), DOCS / "metrics.md": metrics(), DOCS / "verl.md": verl_keys()}
    return {path: path.read_text().partition(MARK)[0] + MARK + table for path, table in tables.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
