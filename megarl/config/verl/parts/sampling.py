"""The prompts, and how responses to them are sampled in training and in validation."""

from megarl.config.verl.data_files import as_list, has_column
from megarl.config.verl.draft import Draft
from megarl.config.verl.keys import ROLLOUT
from megarl.config.verl.releases import V0_4, V0_9
from megarl.config.verl.script import Script

_VALIDATION = f"{ROLLOUT}val_kwargs."
_TRUNCATIONS = {"error": "error", "left": "cut_left", "right": "cut_right"}


def translate(script: Script, draft: Draft) -> None:
    _prompts(script, draft)
    _lengths(script, draft)
    draft.copy("rollout.prompts", _batch_size_key(script))
    draft.copy("rollout.samples", f"{ROLLOUT}n")
    for name in ("temperature", "top_p", "ignore_eos"):
        draft.copy(f"rollout.{name}", ROLLOUT + name)
    draft.set("rollout.top_k", _top_k(script[f"{ROLLOUT}top_k"]), f"{ROLLOUT}top_k")
    if script[f"{ROLLOUT}name"]:
        engine = "sglang" if script[f"{ROLLOUT}name"] == "sglang" else "auto"
        draft.set("rollout.engine", engine, f"{ROLLOUT}name")
    if script["data.val_files"]:
        draft.copy("data.eval", "data.val_files")
    _validation(script, draft)


def _batch_size_key(script: Script) -> str:
    """Return the key that counts a step's prompts. verl's older trainer takes each of its loader's batches whole."""
    is_older_trainer = script.release is V0_4 or not script["trainer.use_v1"]
    if is_older_trainer and script["data.gen_batch_size"] and not script["algorithm.filter_groups.enable"]:
        return "data.gen_batch_size"
    return "data.train_batch_size"


def _prompts(script: Script, draft: Draft) -> None:
    draft.copy("data.train", "data.train_files")
    if "data.train_files" not in script:
        draft.warn("data.train_files is not given, so data.train is verl's default.")
    draft.copy_if_given("data.prompt_key", "data.prompt_key")
    draft.copy_if_given("data.chat", "data.apply_chat_template")
    thinking = ("data.qwen3_thinking", "data.apply_chat_template_kwargs.enable_thinking")
    draft.set("data.qwen3_thinking", all(script[key] for key in thinking), *thinking)
    draft.copy("data.shuffle", "data.shuffle")
    draft.set("data.drop_last", True)
    images = script["data.image_key"]
    if images and has_column(as_list(script["data.train_files"]), images) is not False:
        draft.refuse("data.image_key", "megarl trains on text alone")


def _lengths(script: Script, draft: Draft) -> None:
    draft.copy("data.max_prompt_tokens", "data.max_prompt_length")
    response_length = f"{ROLLOUT}response_length" if script[f"{ROLLOUT}response_length"] else "data.max_response_length"
    draft.copy("rollout.max_new_tokens", response_length)
    prompt, response = draft["data.max_prompt_tokens"], draft["rollout.max_new_tokens"]
    for key, needed in {f"{ROLLOUT}prompt_length": prompt, f"{ROLLOUT}max_model_len": prompt + response}.items():
        if script[key] and script[key] < needed:
            draft.refuse(key, f"megarl has no second limit on lengths, and the other keys allow {needed} tokens")

    truncation = script["data.truncation"]
    if script["data.filter_overlong_prompts"]:
        draft.set("data.overlong", "drop", "data.filter_overlong_prompts")
    elif truncation not in _TRUNCATIONS:
        draft.refuse("data.truncation", "megarl cuts a prompt on the left or on the right")
    else:
        draft.set("data.overlong", _TRUNCATIONS[truncation], "data.truncation", "data.filter_overlong_prompts")
        if script.release is V0_9 and truncation != "left":
            draft.warn(
                f"data.overlong follows data.truncation={truncation}. verl 0.9.1 itself ignores that key, and cuts "
                "long prompts on the left, as data.overlong=cut_left does."
            )


def _validation(script: Script, draft: Draft) -> None:
    do_sample, temperature = f"{_VALIDATION}do_sample", f"{_VALIDATION}temperature"
    # Older releases decode greedily unless do_sample is on. The newest reads only the temperature.
    is_sampled = script[temperature] > 0 and (script[do_sample] or script.release is V0_9)
    if is_sampled and not script[do_sample]:
        draft.warn("Validation samples, as in verl 0.9.1. Older releases were greedy without val_kwargs.do_sample.")
    draft.set("eval.temperature", script[temperature] if is_sampled else 0.0, temperature, do_sample)
    draft.copy("eval.samples", f"{_VALIDATION}n")
    if script["data.val_max_samples"] > 0:
        draft.copy("eval.max_problems", "data.val_max_samples")
        draft.warn("eval.max_problems takes the first problems of each source, which need not be verl's choice.")
    if is_sampled:
        wanted = {"top_p": script[f"{_VALIDATION}top_p"], "top_k": _top_k(script[f"{_VALIDATION}top_k"])}
        for name, value in wanted.items():
            if value != draft[f"rollout.{name}"]:
                draft.set(f"eval.{name}", value or 0, _VALIDATION + name)


def _top_k(value: int) -> int | None:
    return value if value > 0 else None
