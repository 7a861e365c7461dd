"""The `model`, `lora` and `fp8` sections of a config."""

from dataclasses import dataclass
from typing import Literal

from megarl.config.sections.setting import setting


@dataclass
class ModelConfig:
    """These settings choose the model to train, its precision and its kernels."""

    path: str = setting(
        "",
        "Start from this model. It is required, and can be a Hugging Face name or folder, a folder from `megarl "
        "convert`, a megarl checkpoint, or a PEFT adapter.",
    )
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Hold the weights and compute in this precision. `auto` is `float32` on a CPU and `bfloat16` on a GPU."
    )
    layers: Literal["auto", "te", "local"] = setting(
        "auto",
        "Build the model from Transformer Engine's layers (`te`) or from Megatron's own PyTorch layers (`local`). "
        "`auto` is `te` on a GPU where Transformer Engine is installed, and otherwise `local`.",
    )
    attention: Literal["auto", "varlen", "fa4", "fa2", "sdpa"] = setting(
        "auto",
        "Train with this attention kernel: FlashAttention-4 (`fa4`), FlashAttention-2 (`fa2`) or PyTorch's masked "
        "SDPA (`sdpa`). `varlen` is `fa4` on Hopper or newer if it passes a check at start-up, and otherwise `fa2`. "
        "`auto` is `varlen` in bfloat16 on Ampere or newer if FlashAttention supports the head size, and otherwise "
        "`sdpa`.",
    )
    linear_attention: Literal["auto", "fla", "torch"] = setting(
        "auto",
        "Train Qwen3.5's gated delta-net with the kernel of flash-linear-attention (`fla`), or in plain `torch`. "
        "`auto` is `fla` on a GPU, and otherwise `torch`.",
    )
    head: Literal["auto", "torch"] = setting(
        "auto",
        "Choose how the trainer turns logits into log-probs. `auto` compiles that work on a GPU, and checks it at "
        "start-up. `torch` leaves it uncompiled, as it is on a CPU.",
    )


@dataclass
class LoraConfig:
    """These settings train low-rank adapters on a frozen model. See [LoRA](lora.md)."""

    rank: int | None = setting(
        None, "Train adapters of this rank, and freeze everything else. `null` trains all the weights.", at_least=1
    )
    alpha: float = setting(32.0, "Scale each adapter's output by this value divided by `lora.rank`.", above=0)
    targets: Literal["all"] | list[str] = setting(
        "all",
        "Put adapters on these modules, under PEFT's names, such as `[q_proj, v_proj]`. `all` is every projection of "
        "attention, the MLPs and the experts.",
    )


@dataclass
class Fp8Config:
    """These settings turn on FP8 for training, for sampling or for both. See [Clusters](clusters.md)."""

    recipe: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] | None = setting(
        None,
        "Run the transformer layers' matmuls in FP8 during training, with this Transformer Engine scaling recipe. "
        "`null` trains without FP8.",
    )
    format: Literal["auto", "e4m3", "hybrid"] = setting(
        "auto",
        "Train in this FP8 format: `e4m3` uses E4M3 throughout, and `hybrid` uses E5M2 for gradients. `auto` is "
        "`hybrid` with `fp8.recipe=delayed`, and otherwise `e4m3`.",
    )
    first_layers_bf16: int = setting(
        0,
        "Train this many of the first layers in bfloat16 instead of FP8. It needs an `fp8.recipe` other than "
        "`delayed`.",
        at_least=0,
    )
    last_layers_bf16: int = setting(
        0,
        "Train this many of the last layers in bfloat16 instead of FP8. It needs an `fp8.recipe` other than `delayed`.",
        at_least=0,
    )
    rollout: bool = setting(
        False,
        "Sample from FP8 weights. The attention and MLP projections are quantized in blocks during each weight sync.",
    )
    rollout_skip: list[str] | None = setting(
        None,
        "Keep these modules in bfloat16 on the servers under `fp8.rollout`, such as `[model.layers.0, self_attn]`. "
        "`null` quantizes every projection.",
    )
