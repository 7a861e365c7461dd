"""An FP8 Hugging Face checkpoint, calibrated and written by ModelOpt."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from megarl.checkpoint.model_folder import ModelFolder
from megarl.core.files import partial_path, publish
from megarl.core.records import Ints

_HELD_OUT_EVERY = 4
_BATCH = 8


@dataclass(frozen=True)
class Shift:
    """Of the log-probs of tokens that the original model sampled, after prompts that did not calibrate."""

    tokens: int
    mean: float
    largest: float
    same_likeliest: float


@torch.no_grad()
def export_fp8(
    source: ModelFolder, destination: Path, prompts: list[Ints], new_tokens: int, say: Callable[[str], None]
) -> Shift:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    options = {"dtype": dtype, "device_map": "auto", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(source.path, **options).eval()
    say(f"sampling {new_tokens} tokens after each of {len(prompts)} prompts")
    torch.manual_seed(0)
    rows = [
        row
        for start in range(0, len(prompts), _BATCH)
        for row in _continued(model, prompts[start:][:_BATCH], new_tokens)
    ]
    held_out, calibration = rows[::_HELD_OUT_EVERY], [row for n, row in enumerate(rows) if n % _HELD_OUT_EVERY]
    before = _score(model, held_out, new_tokens)
    say(f"calibrating on {len(calibration)} of them")
    mtq.quantize(model, mtq.FP8_DEFAULT_CFG, lambda _: [model.model(row[None]) and None for row in calibration])
    after = _score(model, held_out, new_tokens)

    partial = partial_path(destination)
    try:
        partial.mkdir(parents=True)
        source.copy_companions(partial, None)
        # What stays unquantised is stored as SGLang's FP8 layers need their activations: in bfloat16.
        export_hf_checkpoint(model.to(torch.bfloat16), dtype=torch.bfloat16, export_dir=partial)
        publish(partial, destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    moved = (after[0] - before[0]).abs()
    return Shift(len(moved), moved.mean().item(), moved.max().item(), (after[1] == before[1]).float().mean().item())


def _continued(model: Any, prompts: list[Ints], new_tokens: int) -> list[Tensor]:
    """A policy mostly reads its own responses, so they calibrate too."""
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt.tolist() for prompt in prompts], device=model.device)
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "pad_token_id": 0}
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    rows = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **lengths, **sampling)
    return [row[width - len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]


def _score(model: Any, rows: list[Tensor], new_tokens: int) -> tuple[Tensor, Tensor]:
    """The log-prob of each sampled token, and the likeliest token in its place."""
    logprobs, likeliest = [], []
    for row in rows:
        logits = model(row[None, :-1], logits_to_keep=new_tokens).logits[0].float()
        logprobs.append(logits.log_softmax(-1).gather(1, row[-new_tokens:, None].to(logits.device))[:, 0])
        likeliest.append(logits.argmax(-1))
    return torch.cat(logprobs), torch.cat(likeliest)
