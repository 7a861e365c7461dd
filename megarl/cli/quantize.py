"""`megarl quantize`: exporting a model in FP8 with ModelOpt."""

import importlib.util
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from megarl.checkpoint.model_folder import ModelFolder, open_model
from megarl.config.schema import DataConfig
from megarl.core.errors import RunError, UserError
from megarl.core.files import explain_write_error
from megarl.data.reading.readers import data_sources
from megarl.models.architecture import Architecture
from megarl.models.blocks.self_attention import SelfAttention
from megarl.tracking.logs import output_to_stderr


def quantize(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A Hugging Face model name or folder, or a Megatron checkpoint.")
    ],
    destination: Annotated[
        Path, typer.Argument(metavar="DST", help="The folder to write, which must be new or empty.")
    ],
    data: Annotated[
        str | None, typer.Option(help="A file of calibration prompts. Default: the model samples without a prompt.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Apply the chat template to plain prompts, like data.chat.")
    ] = False,
    prompts: Annotated[
        int, typer.Option(min=2, help="The number of prompts. A quarter are held out to measure the error.")
    ] = 64,
    max_prompt_tokens: Annotated[
        int, typer.Option(min=1, help="Longer prompts are truncated from the left to this length.")
    ] = 512,
    new_tokens: Annotated[int, typer.Option(min=1, help="The number of tokens to sample after each prompt.")] = 32,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the sizes and the change in log-probs as JSON.")
    ] = False,
) -> None:
    """Export a model in FP8 for SGLang to serve.

    It calibrates the scales with ModelOpt, and shows how much the model's log-probs change.
    """
    if not all(map(importlib.util.find_spec, ("modelopt", "accelerate"))):
        raise UserError("`megarl quantize` needs ModelOpt. Run `make install-quantize`.")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"DST: {destination} already exists and is not an empty folder. Choose another folder.")
    model, settings = open_model(source, "SRC", _check_family), DataConfig(chat=chat, overlong="cut_left")
    limit = min(max_prompt_tokens, model.architecture.context - new_tokens)
    with output_to_stderr(), tempfile.TemporaryDirectory() as scratch:
        ids = _prompts(model, data, settings, limit, prompts)
        from megarl.checkpoint.convert import as_hf
        from megarl.checkpoint.modelopt_export import export_fp8

        model = as_hf(model, Path(scratch) / "hf")
        try:
            shift = export_fp8(model, destination.resolve(), ids, new_tokens, print)
        except OSError as error:
            raise RunError(explain_write_error(destination, error)) from error
        before, after = (
            sum(f.stat().st_size for f in path.glob("*.safetensors")) for path in (model.path, destination)
        )
    if as_json:
        print(json.dumps({"bytes_before": before, "bytes": after, "logprob_shift": asdict(shift)}))
    else:
        print(f"wrote {after / 1e6:.0f} MB of weights to {destination}, from {before / 1e6:.0f} MB")
        print(
            f"on {shift.tokens} held-out tokens, log-probs moved by {shift.mean:.3f} on average and "
            f"{shift.largest:.3f} at most; the likeliest token stayed the same for {shift.same_likeliest:.1%}"
        )


def _check_family(model: Architecture) -> None:
    if not all(isinstance(layer.attention, SelfAttention) for layer in model.distinct_layers):
        raise UserError(
            f"`megarl quantize` supports only grouped-query attention, and {model.family} has another kind. Serve it "
            "with SGLang's own `--quantization fp8`, or train with fp8.rollout=true."
        )


def _prompts(model: ModelFolder, data: str | None, settings: DataConfig, limit: int, count: int) -> list[Any]:
    """Return the token ids of up to `count` calibration prompts, each of at most `limit` tokens."""
    import numpy as np

    from megarl.core.seeds import seeded_order
    from megarl.data.prompts import load_prompts

    sources, tokenizer = data_sources("--data", data), model.load_tokenizer()
    if limit < 1:
        raise UserError(f"--new-tokens must be below the model's context, {model.architecture.context}.")
    if not sources:
        print("warning: without --data, the scales come from text that the model samples freely", file=sys.stderr)
        return [np.array(tokenizer.encode("\n"))] * count
    ids = load_prompts(sources, settings, tokenizer, limit, needs_answer=False).ids
    if len(ids) < 2:
        raise UserError("--data needs at least two prompts: one to calibrate, and one to measure the change.")
    return [ids[number] for number in seeded_order(len(ids), "calibration")[:count]]
