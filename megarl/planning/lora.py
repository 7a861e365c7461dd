"""Turning the `lora` settings into a model's adapters, and deciding how those reach the engines. Imports no torch."""

from megarl.checkpoint.adapter_folder import AdapterFolder
from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.layout import Layout
from megarl.models.lora import EXPERTS, RATES, Lora, adapter_table, choose_modules, sglang_modules


def plan_lora(config: Config, model: Architecture) -> Lora | None:
    """Return the adapters that the run trains, or None if it trains all the weights."""
    lora = config.lora
    return Lora(lora.rank, lora.alpha, choose_modules(lora.targets, model)) if lora.rank else None


def check_lora_layout(config: Config, model: Architecture, layout: Layout) -> None:
    """Raise UserError if a pipeline stage would have nothing to train, which Megatron's optimizer cannot handle."""
    if lora := plan_lora(config, model):
        adapted = {weight.layer for weight in adapter_table(model, lora)}
        for chunk in (chunk for stage in range(layout.pp) for chunk in layout.chunk_layers(stage)):
            if adapted.isdisjoint(range(chunk.start, chunk.stop)):
                raise UserError(
                    f"lora.targets gives no adapter to the pipeline stage that begins at layer {chunk.start}. Name "
                    "more modules, or change parallel.pp or parallel.stage_layers."
                )


def check_continues(lora: Lora | None, adapter: AdapterFolder | None) -> None:
    """Raise UserError unless the run's adapters have the shape of those in model.path, which they start from."""
    if lora and adapter and lora != (own := adapter.lora):
        raise UserError(
            f"model.path holds other adapters than the lora settings describe. To train them further, set "
            f"lora.rank={own.rank} lora.alpha={own.alpha} 'lora.targets=[{', '.join(own.modules)}]'. To put new ones "
            "on top, first merge them with `megarl convert --to hf`."
        )


def why_merged(config: Config, model: Architecture, lora: Lora, engine: str) -> str:
    """Return why the engines need the adapters merged into the weights, or "" if they can take them as they are."""
    if any(module.startswith(EXPERTS) for module in lora.modules):
        return "the engines take no adapters on experts"
    if engine != "sglang":
        return ""
    reasons = {
        "on the MLPs of a model with experts": model.experts and any(m.startswith("mlp.") for m in lora.modules),
        "on the linear attention of a model with experts": model.experts and sglang_modules(lora) == ("all",),
        "with latent attention": any(isinstance(block, LatentAttention) for block in model.distinct_blocks),
        f"on {' or '.join(RATES)}": any(module.endswith(RATES) for module in lora.modules),
        "with rollout.attention_dp": config.rollout.attention_dp > 1,
    }
    return next((f"SGLang is given no adapters {reason}" for reason, holds in reasons.items() if holds), "")
