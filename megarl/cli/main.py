"""The `megarl` command. Each command imports what it needs late, so that mistakes are reported at once."""

import os
import sys
from typing import Annotated

import typer

from megarl import __version__
from megarl.cli.convert import convert
from megarl.cli.train import train
from megarl.errors import MegarlError, Preempted, UserError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(train)
app.command()(convert)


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
    # Under torchrun all ranks meet a mistake or a stop together, and one of them says so.
    is_silent = os.environ.get("LOCAL_RANK", "0") != "0"
    try:
        app(arguments, prog_name="megarl")
    except MegarlError as error:
        if not (is_silent and isinstance(error, UserError | Preempted)):
            print(error if isinstance(error, Preempted) else f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
