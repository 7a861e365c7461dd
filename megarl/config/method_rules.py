"""The rules of LoRA, supervised training, teachers, references and sampling masks."""

from megarl.config.environment_rules import Rule
from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config, LoraConfig

_LARGEST_MASK = 1024  # SGLang refuses a mask above 4096 ids, and ties can make one larger than top_k.


def method_rules(config: Config) -> list[Rule]:
    """Return each rule, as a value that is true if the config breaks it and the message for that case."""
    return [*_lora_rules(config), *_teacher_rules(config), *_supervised_rules(config), *_sampling_mask_rules(config)]


def _lora_rules(config: Config) -> list[Rule]:
    lora = config.lora
    return [
        (not lora.rank and lora != LoraConfig(), "lora.alpha and lora.targets need lora.rank. Set it, or remove them."),
        (
            lora.rank and config.fp8.rollout,
            "fp8.rollout quantizes the weights that are pushed, and LoRA pushes adapters. Set fp8.rollout=false.",
        ),
    ]


def _teacher_rules(config: Config) -> list[Rule]:
    algorithm, teacher = config.algorithm, config.teacher
    return [
        (teacher.path and teacher.url, "teacher.path and teacher.url are two teachers. Set one of them to null."),
        (
            algorithm.advantage == "none" and algorithm.objective == "clipped" and not teacher.is_set,
            "Distillation, which is algorithm.advantage=none, needs a teacher. Set teacher.path or teacher.url.",
        ),
        (
            teacher.offload and not teacher.path,
            "teacher.offload needs teacher.path. Set it, or remove teacher.offload.",
        ),
        (
            teacher.url and (config.rollout.temperature != 1 or config.train.sampling_mask),
            "The server at teacher.url scores at temperature 1 over the whole vocabulary. Set rollout.temperature=1 "
            "and train.sampling_mask=false, or use teacher.path.",
        ),
        (
            config.rollout.dynamic_rounds and not algorithm.uses_rewards,
            "rollout.dynamic_rounds chooses groups by their rewards, which this method does not use. Set it to 0.",
        ),
        (
            config.reference.path and not algorithm.has_reference,
            "reference.path is not used without a KL term. Set algorithm.kl_coef above 0, or remove it.",
        ),
    ]


def _supervised_rules(config: Config) -> list[Rule]:
    algorithm = config.algorithm
    if not algorithm.is_supervised:
        return []
    return [
        (
            config.teacher.is_set or algorithm.has_critic,
            "sft has no advantages, so it cannot use a teacher or a critic. Remove it, or change algorithm.name.",
        ),
        (
            algorithm.old_logprobs == "sampler" or config.correction != "none" or config.train.sampling_mask,
            "sft has no sampler. Remove algorithm.old_logprobs, algorithm.correction and train.sampling_mask.",
        ),
        (
            config.train.routing_replay is True and (config.data.eval or not config.rollout.replay),
            "sft's data has no routes to replay. Set train.routing_replay=false.",
        ),
        (
            config.data.overlong == "cut_left" and (config.data.eval or not config.rollout.replay),
            "sft cannot cut the start of a chat. Set data.overlong to drop, cut_right or error.",
        ),
    ]


def _sampling_mask_rules(config: Config) -> list[Rule]:
    top_k = config.rollout.top_k
    return [
        (
            config.train.sampling_mask and needs_engines(config) and not (top_k and top_k <= _LARGEST_MASK),
            f"train.sampling_mask stores the kept ids of every token, so it needs a rollout.top_k of at most "
            f"{_LARGEST_MASK}, also beside rollout.top_p. Set one, such as rollout.top_k=64.",
        )
    ]
