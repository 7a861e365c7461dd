"""The entry point of the `megarl` command.

Each subcommand imports heavy libraries inside its function, so that a user's mistake is reported at once.
"""

import os
import signal
import sys
import time
from typing import Annotated

import typer

from megarl.cli.convert import convert
from megarl.cli.data import data
from megarl.cli.doctor import doctor
from megarl.cli.evaluate import evaluate
from megarl.cli.from_verl import KEEP_UNKNOWN_OPTIONS, from_verl
from megarl.cli.grade import grade
from megarl.cli.node import node
from megarl.cli.plan import plan
from megarl.cli.quantize import quantize
from megarl.cli.recipes import recipes
from megarl.cli.report import report
from megarl.cli.serve import serve
from megarl.cli.train import train
from megarl.core.errors import MegarlError, Preempted, UserError
from megarl.core.printable import printable
from megarl.core.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(train)
app.command("eval")(evaluate)
app.command()(serve)
for command in (report, recipes, plan, convert, quantize, grade, doctor, node):
    app.command()(command)
app.command(context_settings=KEEP_UNKNOWN_OPTIONS)(from_verl)
app.add_typer(data, name="data")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"megarl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Reinforcement learning for language models on Megatron-Core, SGLang and Ray."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command. An expected error becomes a message on standard error and an exit status."""
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"  # Read now: training removes torchrun's variables.
    try:
        app(arguments, prog_name="megarl")
    except MegarlError as error:
        # Under torchrun every rank raises most errors, and only the first on each node prints them. The others wait
        # before they exit, or torchrun would kill the first before it has printed.
        if not is_first and (isinstance(error, UserError | Preempted) or error.is_on_all_ranks):
            if not isinstance(error, Preempted):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                time.sleep(10)
        else:
            print(printable(error if isinstance(error, Preempted) else f"error: {error}"), file=sys.stderr)
        sys.exit(error.exit_status)
