"""The model: its weights, precision, adapters and routing."""

from megarl.config.verl.data_files import as_list
from megarl.config.verl.draft import Draft
from megarl.config.verl.keys import MEGATRON, MODEL, ROLLOUT, TRANSFORMER
from megarl.config.verl.script import Script

_DTYPES = {"bf16": "bfloat16", "fp32": "float32", "auto": "bfloat16"}
_FUSED_MODULES = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


def translate(script: Script, draft: Draft) -> None:
    draft.copy("model.path", f"{MODEL}path")
    if f"{MODEL}path" not in script:
        draft.warn(f"{MODEL}path is not given, so model.path is verl's default.")
    if script[f"{MODEL}tokenizer_path"] not in (None, script[f"{MODEL}path"]):
        draft.refuse(f"{MODEL}tokenizer_path", "megarl uses the tokenizer in the model's folder")
    if script[f"{MEGATRON}use_dist_checkpointing"]:
        draft.warn("The weights come from model.path, and not from dist_checkpointing_path. They must be the same.")
    _precision(script, draft)
    _adapters(script, draft)
    _routing_replay(script, draft)


def _precision(script: Script, draft: Draft) -> None:
    trainer, sampler = (_DTYPES.get(script[key], script[key]) for key in (f"{MEGATRON}dtype", f"{ROLLOUT}dtype"))
    if trainer == "float32":
        draft.set("model.dtype", trainer, f"{MEGATRON}dtype", f"{ROLLOUT}dtype")
    for key, dtype in {f"{MEGATRON}dtype": trainer, f"{ROLLOUT}dtype": sampler}.items():
        if dtype not in ("bfloat16", "float32") or (dtype != trainer and trainer in ("bfloat16", "float32")):
            draft.refuse(key, "megarl trains and samples in one precision, which is bfloat16 or float32")
    if script[f"{ROLLOUT}quantization"] == "fp8":
        draft.set("fp8.rollout", True, f"{ROLLOUT}quantization")
    elif script[f"{ROLLOUT}quantization"]:
        draft.refuse(f"{ROLLOUT}quantization", "megarl quantizes the sampler's weights only to fp8")
    if script[f"{TRANSFORMER}fp8"]:
        draft.copy("fp8.format", f"{TRANSFORMER}fp8")
        draft.copy("fp8.recipe", f"{TRANSFORMER}fp8_recipe")


def _adapters(script: Script, draft: Draft) -> None:
    """Translate LoRA, for which verl has one set of keys under FSDP and another under Megatron."""
    own, other = f"{MODEL}lora_rank", f"{MODEL}lora.rank"
    if script.uses_megatron:
        own, other = other, own
    rank = own if script[own] > 0 else other
    if script[rank] <= 0:
        return
    if rank != own:
        draft.warn(f"{script.show(rank)} is translated, though verl's trainer reads only {own} with this back end.")
    draft.copy("lora.rank", rank)
    if rank == f"{MODEL}lora.rank":
        draft.copy("lora.alpha", f"{MODEL}lora.alpha")
        if modules := as_list(script[f"{MODEL}lora.target_modules"]):
            if not set(modules) <= _FUSED_MODULES.keys():
                draft.refuse(f"{MODEL}lora.target_modules", f"only {', '.join(_FUSED_MODULES)} are translated")
            targets = [target for module in modules for target in _FUSED_MODULES.get(module, [])]
            draft.set("lora.targets", targets, f"{MODEL}lora.target_modules")
        draft.warn("Megatron puts one adapter on a fused projection, and megarl one on each part, as PEFT does.")
    else:
        draft.copy("lora.alpha", f"{MODEL}lora_alpha")
        modules = as_list(script[f"{MODEL}target_modules"])
        draft.set("lora.targets", "all" if modules == ["all-linear"] else modules, f"{MODEL}target_modules")


def _routing_replay(script: Script, draft: Draft) -> None:
    mode, records_routes = f"{MEGATRON}router_replay.mode", f"{ROLLOUT}enable_rollout_routing_replay"
    if script[mode] not in ("disabled", "R3"):
        draft.refuse(mode, "megarl replays only the sampler's routes, which is R3")
    elif script[mode] == "R3":
        draft.set("train.routing_replay", True, mode, records_routes)
    elif script[records_routes]:
        draft.warn(f"{script.show(records_routes)} has no effect in verl, since router_replay.mode is not R3.")
