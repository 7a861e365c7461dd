"""`megarl convert`: converting a checkpoint between Hugging Face and Megatron format."""

import logging
import signal
import warnings
from pathlib import Path
from typing import Annotated, Literal

import typer

from megarl.checkpoint.model_folder import ModelFolder, open_model
from megarl.core.errors import RunError, UserError

_TOLERANCE = 1e-3  # Relative to the largest logit. Rounding gives about 1e-5, and a misplaced tensor far more.


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A Hugging Face name or folder, a checkpoint, or an adapter.")
    ],
    destination: Annotated[
        Path, typer.Argument(metavar="DST", help="The folder to write, which must be new or empty.")
    ],
    to: Annotated[
        Literal["hf", "megatron", "peft"],
        typer.Option(help="The format to write. hf and megatron merge any adapters, and peft writes them alone."),
    ],
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="The dtype of the written weights. Default: the source's."),
    ] = None,
    shard_mb: Annotated[
        float, typer.Option(min=0, help="The size of each output file in MB. One is held in memory at a time.")
    ] = 1000,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check that both formats give the same logits. Loads the model in float32.")
    ] = False,
) -> None:
    """Convert a model to Hugging Face, Megatron or PEFT format.

    It runs in one process, and needs no GPU.
    """
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"DST: {destination} already exists and is not an empty folder. Choose another folder.")
    folder = open_model(source, "SRC")
    if to == "peft" and not folder.adapter:
        raise UserError(f"--to peft needs adapters, and {source} has none. Give it a checkpoint of a LoRA run.")
    if verify and folder.adapter:
        raise UserError("--verify compares two formats of whole weights, and SRC holds adapters. Leave it out.")
    if verify and folder.is_megatron == (to == "megatron"):
        raise UserError(f"--verify compares the two formats, and {source} is already in {to} format.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the unfinished folder is removed.

    from rich.console import Console
    from rich.progress import Progress

    from megarl.checkpoint.convert import Conversion, convert_folder

    conversion = Conversion(folder, to, dtype, shard_mb * 1e6)
    with Progress(console=Console(stderr=True)) as progress:
        bar = progress.add_task("converting", total=conversion.parameters)

        def check(result: Path) -> None:
            progress.stop()
            if verify:
                _verify(folder, open_model(result, "DST"), dtype)

        convert_folder(conversion, destination, lambda done: progress.advance(bar, done), check)
    print(f"wrote {conversion.parameters:,} parameters to {destination}")


def _verify(source: ModelFolder, result: ModelFolder, dtype: str | None) -> None:
    """Compare Megatron's logits for one folder with transformers' for the other, and raise RunError if they differ."""
    import torch

    from megarl.core.system.network import LOOPBACK
    from megarl.platform.device import activate
    from megarl.rollout.driver_env import use_interface_of

    warnings.simplefilter("ignore")  # Megatron lists every GPU library that it does not find.
    logging.disable(logging.WARNING)
    use_interface_of(LOOPBACK)
    activate(on_gpu=False)
    from megarl.trainer.conversion_check import logit_difference

    megatron, hf = (source, result) if source.is_megatron else (result, source)
    if not source.has_plain_config:  # Its FP8 weights were converted to bfloat16.
        dtype = dtype or "bfloat16"
    difference = logit_difference(megatron, hf, getattr(torch, dtype) if dtype else None)
    if not difference <= _TOLERANCE:
        raise RunError(
            f"Megatron's and transformers' logits differ by {difference:.1e} of the largest logit. Nothing was written."
        )
    print(f"verified: Megatron's and transformers' logits differ by {difference:.1e} of the largest logit")
