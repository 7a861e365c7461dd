"""`megarl report`: writing the HTML report about one or more runs."""

from pathlib import Path
from typing import Annotated

import typer

from megarl.tracking.run_folder import RunFolder


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN_DIR...", help="The runs' folders. Several runs' charts and configs are compared."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The file to write. Default: report.html in the first RUN_DIR."),
    ] = None,
) -> None:
    """Write an HTML report with charts, warnings and samples.

    The report is a single file that works offline. The run may still be training.
    """
    from megarl.tracking.report import write_report

    written = write_report([RunFolder(path) for path in runs], output)
    print(typer.format_filename(written))
