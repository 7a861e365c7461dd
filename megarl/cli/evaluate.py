"""`megarl eval`: scoring a model on held-out data."""

import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

from megarl.config.load import load_evaluation_config
from megarl.config.schema import Config
from megarl.core.printable import printable
from megarl.core.system.limits import raise_open_file_limit
from megarl.launch.machine_checks.checks import check_local_machine


def evaluate(
    conf: Annotated[
        Path, typer.Argument(help="A YAML config file, or a name from `megarl recipes`.", show_default=False)
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings that override the config, such as eval.samples=4."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Score a model on held-out data.

    model.path is a Hugging Face model, a checkpoint or an adapter, and data.eval is the data. The results and the
    responses are stored in a new folder under run.dir.
    """
    results = run_evaluation(load_evaluation_config(conf, overrides or []))
    if as_json:
        print(json.dumps(results))
    else:
        _print_table(results["benchmarks"])
        print(f"the results and responses are in {results['folder']}")


def run_evaluation(config: Config) -> dict[str, Any]:
    """Run an evaluation, print its warnings, and return its results."""
    raise_open_file_limit()
    check_local_machine(config, trains=False)
    from megarl.evaluation.run import evaluate

    results = evaluate(config)
    for warning in results["warnings"]:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    return results


def _print_table(benchmarks: dict[str, Any]) -> None:
    """Print a table with a column for each benchmark and a row for each score, in percent."""
    from rich.console import Console
    from rich.markup import escape
    from rich.table import Table

    scores = {name: benchmark["scores"] for name, benchmark in benchmarks.items()}
    table = Table("%", *(escape(printable(name)) for name in scores))
    if has_mean := len(scores) > 1:
        table.add_column("mean")
    table.add_row("problems", *(str(benchmark["problems"]) for benchmark in benchmarks.values()))
    for row in dict.fromkeys(name for by_name in scores.values() for name in by_name):
        cells = [_format_score(by_name[row]) if row in by_name else "" for by_name in scores.values()]
        if has_mean:
            mean = fmean(by_name[row]["value"] for by_name in scores.values() if row in by_name)
            cells.append(f"{100 * mean:.1f}")
        table.add_row(row, *cells)
    Console(emoji=False).print(table)


def _format_score(score: dict[str, Any]) -> str:
    """Return a score in percent, with its standard error if it has one."""
    value = f"{100 * score['value']:.1f}"
    return f"{value} ± {100 * score['error']:.1f}" if score["error"] else value
