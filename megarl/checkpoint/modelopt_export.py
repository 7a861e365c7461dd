"""Post-training quantization to an FP8 Hugging Face checkpoint, with ModelOpt."""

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

_HELD_OUT_EVERY = 4  # Every fourth prompt measures the result, and the others calibrate.
_BATCH_SIZE = 8


@dataclass(frozen=True)
class LogprobShift:
    """How far quantization change the log-probs of tokens that the original model sampled after held-out prompts."""

    tokens: int
    mean: float  # The mean absolute change.
    largest: float
    same_likeliest: float  # The fraction of positions at which the likeliest token stayed the same.


@torch.no_grad()
def export_fp8(
    source: ModelFolder, destination: Path, prompts: list[Ints], new_tokens: int, say: Callable[[str], None]
) -> LogprobShift:
    """Calibrate on `prompts`, each continued by `new_tokens` sampled tokens, and write the FP8 model.

    `say` is called with progress messages.
    """
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    options = {"dtype": dtype, "device_map": "auto", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(source.path, **options).eval()
    say(f"sampling {new_tokens} tokens after each of {len(prompts)} prompts")
    torch.manual_seed(0)
    rows = [
        row
        for start in range(0, len(prompts), _BATCH_SIZE)
        for row in _sample_continuations(model, prompts[start:][:_BATCH_SIZE], new_tokens)
    ]
    held_out, calibration = rows[::_HELD_OUT_EVERY], [row for n, row in enumerate(rows) if n % _HELD_OUT_EVERY]
    before = _score(model, held_out, new_tokens)
    say(f"calibrating on {len(calibration)} of them")
    mtq.quantize(model, mtq.FP8_DEFAULT_CFG, lambda _: [model.model(row[None]) and None for row in calibration])
    after = _score(model, held_out, new_tokens)

    partial = partial_path(destination)
    try:
        partial.mkdir(parents=True)
        source.copy_config_and_tokenizer(partial, None)
        # Weights that are not quantized are stored in bfloat16, because SGLang's FP8 layers need bfloat16 inputs.
        export_hf_checkpoint(model.to(torch.bfloat16), dtype=torch.bfloat16, export_dir=partial)
        publish(partial, destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    change = (after[0] - before[0]).abs()
    return LogprobShift(
        len(change), change.mean().item(), change.max().item(), (after[1] == before[1]).float().mean().item()
    )


def _sample_continuations(model: Any, prompts: list[Ints], new_tokens: int) -> list[Tensor]:
    """Return each prompt with a sampled continuation. A policy mostly reads its own tokens, so they calibrate too."""
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt.tolist() for prompt in prompts], device=model.device)
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "pad_token_id": 0}
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    rows = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **lengths, **sampling)
    return [row[width - len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]


def _score(model: Any, rows: list[Tensor], new_tokens: int) -> tuple[Tensor, Tensor]:
    """Return the log-prob of each sampled token, and the likeliest token at its position, each as [tokens]."""
    logprobs, likeliest = [], []
    for row in rows:
        logits = model(row[None, :-1], logits_to_keep=new_tokens).logits[0].float()
        logprobs.append(logits.log_softmax(-1).gather(1, row[-new_tokens:, None].to(logits.device))[:, 0])
        likeliest.append(logits.argmax(-1))
    return torch.cat(logprobs), torch.cat(likeliest)
