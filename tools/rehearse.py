"""Run the GPU trainer at full size on fake tensors, and compare its peak memory with the estimate of `megarl plan`."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from megarl.checkpoint.model_folder import open_architecture
from megarl.config.load import load_any_config
from megarl.core.errors import MegarlError
from megarl.planning.memory import GIB
from megarl.planning.plan import spread_gpus
from tools.rehearsal.report import rehearse

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(help=__doc__)
def main(
    conf: Annotated[Path, typer.Argument(help="A YAML config, or a recipe's name.", show_default=False)],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="Total number of GPUs. Default: the config's, or 8 for each node.")
    ] = None,
    microbatches: Annotated[
        int | None,
        typer.Option(min=1, help="Micro-batches in a step's last update. Default: enough to reach the peak."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Never touch a real GPU.
    # No response is scored, so a judge's settings are not needed.
    config = load_any_config(conf, ["reward.name=math", *(overrides or [])])
    gpus_per_node = spread_gpus(config, gpus)
    with contextlib.redirect_stdout(sys.stderr):
        result = rehearse(config, open_architecture(config.model.path, "model.path"), gpus_per_node, microbatches)
    print(json.dumps(result) if as_json else "\n".join(_describe(result)))


def _describe(result: dict[str, Any]) -> list[str]:
    """Return the lines of the report for a terminal."""
    layout = " ".join(f"{name}={size}" for name, size in result["layout"].items())
    return [
        f"{layout}, with rows of up to {result['longest_row']:,} tokens",
        *result["notes"],
        "\n rank  phase     peak GiB  megarl's syncs  all syncs  collectives  kernels  moved GiB",
        *(
            f"{phase['rank']:5}  {phase['name']:<8}{phase['peak_bytes'] / GIB:10.2f}{phase['host_syncs']:16}"
            f"{sum(phase['syncs_by_line'].values()):11}{sum(phase['collectives'].values()):13}"
            f"{phase['launches']:9}{phase['moved_bytes'] / GIB:11.1f}"
            for phase in result["phases"]
        ),
        f"\nPeak memory: {result['peak_bytes'] / GIB:.2f} GiB. Planned: {result['planned_bytes'] / GIB:.2f} GiB.",
    ]


if __name__ == "__main__":
    try:
        app()
    except MegarlError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
