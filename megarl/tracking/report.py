"""Writing the HTML report about one or more runs. The page is a single file that needs no network."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from megarl.core.errors import UserError, missing_path
from megarl.core.files import atomic_write, explain_write_error
from megarl.core.records import Metrics
from megarl.tracking.config_differences import config_differences, flat_config
from megarl.tracking.figures import draw_sections, run_colour
from megarl.tracking.metrics import format_reward
from megarl.tracking.plots import SIZE
from megarl.tracking.run_folder import RunFolder
from megarl.tracking.samples import read_samples
from megarl.tracking.symptoms import symptoms

_HEADLINES: dict[str, tuple[str, Callable[[float], str]]] = {
    "eval/accuracy": ("Held-out accuracy, first → last", "{:.1%}".format),
    "eval/loss": ("Held-out loss, first → last", "{:.3f}".format),
    "reward/mean": ("Mean reward, first → last", format_reward),
}
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_LISTED = 5  # Damaged files or lines that a note names.


def write_report(folders: list[RunFolder], path: Path | None = None) -> Path:
    """Write the report to `path`, by default report.html in the first folder, and return where it is.

    It takes no lock, so a run may still be training. Damaged files give a note on the page, not an error.
    """
    runs = [_describe(folder, number) for number, folder in enumerate(folders)]
    if len({run["name"] for run in runs}) < len(runs):
        runs = [run | {"name": str(folder.path)} for run, folder in zip(runs, folders, strict=True)]
    page = _render(runs)
    path = path or folders[0].path / "report.html"
    try:
        with atomic_write(path) as file:
            file.write(page)
    except OSError as error:
        raise UserError(explain_write_error(path, error)) from error
    return path


def _render(runs: list[dict[str, Any]]) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    configured = [run for run in runs if run["flat_config"] is not None]
    render = partial(
        templates.get_template("report.html").render,
        runs=runs,
        configured=configured,
        differences=config_differences([run["flat_config"] for run in configured]),
        sections=draw_sections([(run["name"], run["lines"]) for run in runs]),
        samples=[{"name": run["name"], "groups": run["samples"]} for run in runs if run["samples"]],
        size=SIZE,
    )
    page = render()
    # JSON and file names can hold lone surrogates, but a UTF-8 page cannot.
    return _LONE_SURROGATE.sub("\ufffd", render(has_surrogates=True)) if _LONE_SURROGATE.search(page) else page


def _describe(folder: RunFolder, number: int) -> dict[str, Any]:
    """Read a run's folder into what the page's template needs. `number` chooses the run's colour."""
    if not folder.path.exists():
        raise missing_path("RUN_DIR", folder.path)
    if not (folder.path / "metrics.jsonl").exists() and not folder.has_begun():
        raise UserError(f"RUN_DIR: {folder.path} has no metrics.jsonl. Give the run.dir of a run that has started.")
    folder.check_version("RUN_DIR")
    notes: list[str] = []
    lines = _read_metrics(folder, notes)
    config, flat = _read_config(folder, notes)
    samples, damaged = read_samples(folder.samples)
    if damaged:
        notes.append(f"Samples that cannot be read are left out, from {_listed(damaged)}.")
    warnings: dict[str, tuple[float, float, str]] = {}  # Each symptom's first step, last step and message.
    for end, line in enumerate(lines, 1):
        for name, text in symptoms(lines[:end]).items():
            warnings[name] = warnings.get(name, [line["step"]])[0], line["step"], text
    return {
        "name": folder.path.resolve().name,
        "colour": run_colour(number),
        "lines": lines,
        "headlines": _headlines(lines) | {"State": "finished" if folder.hf.exists() else "running or stopped"},
        "warnings": list(warnings.values()),
        "notes": notes,
        "config": config,
        "flat_config": flat,
        "samples": samples,
    }


def _read_metrics(folder: RunFolder, notes: list[str]) -> list[Metrics]:
    try:
        lines, damaged = folder.metrics.scan()
    except OSError as error:
        notes.append(f"metrics.jsonl cannot be read: {error.strerror}.")
        return []
    if damaged:
        notes.append(f"Damaged lines of metrics.jsonl are left out: {_listed(damaged)}.")
    elif not lines:
        notes.append("metrics.jsonl holds no step.")
    return lines


def _read_config(folder: RunFolder, notes: list[str]) -> tuple[str, dict[str, str] | None]:
    """Return the text of config.yaml, and its values by dotted key if it can be parsed."""
    if not (text := folder.config_text()):
        notes.append("config.yaml is missing, empty or unreadable.")
        return text, None
    if (flat := flat_config(text)) is None:
        notes.append("config.yaml is not a YAML mapping, so it cannot be compared with another.")
    return text, flat


def _listed(items: list[str] | list[int]) -> str:
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(map(str, items[:_MAX_LISTED])) + more


def _headlines(lines: list[Metrics]) -> dict[str, str]:
    """Return the headline figures at the top of a run's card, by title."""
    figures = {"Steps": f"{lines[-1]['step'] if lines else 0}"}
    for name, (title, as_text) in _HEADLINES.items():
        if values := [line[name] for line in lines if line.get(name) is not None]:
            figures[title] = f"{as_text(values[0])} → {as_text(values[-1])}"
    return figures | {"Training time (minutes)": f"{sum(line.get('time/step') or 0 for line in lines) / 60:.1f}"}
