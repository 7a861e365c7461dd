"""`megarl from-verl`: printing the config that a verl command stands for."""

import sys
from typing import Annotated

import typer

from megarl.core.printable import printable

# Hydra's flags and a launcher's are arguments here, and not options of this command.
KEEP_UNKNOWN_OPTIONS = {"ignore_unknown_options": True}


def from_verl(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="OVERRIDES...", help="What `python -m verl.trainer.main_ppo` takes, with or without those words."
        ),
    ] = None,
    verl_version: Annotated[
        str | None,
        typer.Option(
            help="Use the defaults of this release of verl: 0.2, 0.4 or 0.9. Default: 0.9, or the release that RISE "
            "or ACPO builds on if the overrides have their keys."
        ),
    ] = None,
) -> None:
    """Translate a verl command into a config.

    Standard output holds the YAML alone. Settings that would change the result and have no equivalent are all listed,
    and the exit status is then 2.
    """
    from megarl.config.verl.translate import translate

    translation = translate(overrides or [], verl_version)
    for warning in translation.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    print(translation.yaml, end="")
