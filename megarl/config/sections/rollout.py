"""The `rollout` section of a config."""

from dataclasses import dataclass
from typing import Any, Literal

from megarl.config.sections.setting import Auto, setting


@dataclass
class RolloutConfig:
    """These settings control how each step's responses are sampled, and the engines that sample them."""

    engine: Literal["auto", "sglang", "local"] = setting(
        "auto",
        "Sample with SGLang servers (`sglang`) or with the built-in engine on transformers (`local`). `auto` is "
        "`sglang` on a GPU and `local` on a CPU.",
    )
    prompts: int = setting(8, "Draw this many problems in each step.", at_least=1)
    samples: int = setting(8, "Sample this many episodes for each problem. They form one group.", at_least=1)
    max_new_tokens: int = setting(
        512,
        "Cut off a response, or one turn of a dialogue, after this many tokens. The model's context length also "
        "limits it.",
        at_least=1,
    )
    ignore_eos: bool = setting(
        False,
        "Keep sampling past the end-of-sequence and end-of-turn tokens. `rollout.stop` and `rollout.stop_token_ids` "
        "still apply.",
    )
    end_of_turn: str | None = setting(
        "auto",
        "End a response at this token. `auto` ends a chat's reply at the token that the chat template puts after a "
        "reply, and `null` adds no such stop.",
    )
    stop: list[str] = setting(
        [], "End a response at any of these strings. The token that completes the string is part of the response."
    )
    stop_token_ids: list[int] = setting(
        [], "End a response at any of these token ids, in addition to the model's own.", at_least=0
    )
    temperature: float = setting(
        1.0,
        "Divide the logits by this temperature, both when sampling and when the trainer computes log-probs.",
        above=0,
    )
    top_p: float = setting(
        1.0,
        "Sample only from the most likely tokens whose probabilities add up to this value. Log-probs are those of the "
        "full distribution, unless `train.sampling_mask` is set.",
        above=0,
        at_most=1,
    )
    top_k: int | None = setting(
        None,
        "Sample only from this many of the most likely tokens. Log-probs are those of the full distribution, unless "
        "`train.sampling_mask` is set. `null` sets no limit.",
        at_least=1,
    )
    deterministic: bool | Auto = setting(
        "auto",
        "Give each sample its own seed, so that a run can be repeated. This slows SGLang, so `auto` is `true` on a "
        "CPU and `false` on a GPU.",
    )
    max_staleness: int = setting(
        0,
        "Let a step train on tokens that weights up to this many steps older have sampled. Above 0, sampling overlaps "
        "training on separate devices. On shared ones, a step leaves its slowest prompts to be finished after the "
        "update.",
        at_least=0,
    )
    extra_prompts: int | Auto = setting(
        "auto",
        "Keep this many more prompts in flight than a step trains on, with `rollout.max_staleness` on shared devices. "
        "It can be at most `rollout.prompts`, and `auto` is half of that, rounded up.",
        at_least=1,
    )
    environment: str = setting(
        "single_turn",
        "Turn problems into episodes with this environment: `single_turn` samples one response, `rise` adds "
        "self-verification, `agent` calls tools, and `external` runs `agent.function` or `agent.command`. Name your "
        "own subclass of `megarl.Environment` as `file.py:Class`.",
    )
    shuffle_groups: bool = setting(
        False,
        "Shuffle each step's groups, with a seed, before cutting mini-batches. Otherwise they keep the order of their "
        "prompts, and RISE's critiques come last.",
    )
    dynamic_rounds: int = setting(
        0,
        "Replace groups whose rewards are all equal with new prompts, for up to this many extra rounds in a step. "
        "This is DAPO's dynamic sampling, and 0 turns it off. Length penalties do not make equal rewards count as "
        "different.",
        at_least=0,
    )
    replay: str | None = setting(
        None,
        "Train on the saved rollouts in this folder, one file for each step, and start no engine. `null` samples from "
        "the policy.",
    )
    servers: int | Auto = setting(
        "auto",
        "Start this many engines in all. `auto` starts one for each node on CPUs. On GPUs it fills all of them with "
        "`cluster.colocate`, and otherwise those that the trainer leaves, by default half.",
        at_least=1,
    )
    tp: int = setting(
        1,
        "Split each SGLang server over this many GPUs, with tensor parallelism. With a multiple of a node's GPUs, a "
        "server spans that many nodes.",
        at_least=1,
    )
    ep: int = setting(
        1,
        "Split each server's experts over this many groups of its GPUs, with expert parallelism. It must divide "
        "`rollout.tp` and the number of experts.",
        at_least=1,
    )
    attention_dp: int = setting(
        1,
        "Divide each server's GPUs into this many attention ranks, each with its own requests and KV cache. It must "
        "divide `rollout.tp`, and needs a model with experts.",
        at_least=1,
    )
    push: Literal["auto", "broadcast", "shared_memory"] = setting(
        "auto",
        "Send new weights to the engines by a collective `broadcast`, or through `shared_memory` (CUDA IPC on a GPU). "
        "`auto` is `shared_memory` on colocated GPUs, and otherwise `broadcast`.",
    )
    concurrency: int | Auto = setting(
        "auto",
        "Generate at most this many responses at once on each engine. `auto` is 128 on a CPU and 1024 on a GPU.",
        at_least=1,
    )
    server_args: dict[str, Any] = setting(
        {}, "Pass these further arguments to each SGLang server, such as `{mem_fraction_static: 0.8}`."
    )
    start_minutes: float = setting(20.0, "Wait at most this many minutes for a server to start.", above=0)
    bucket_mb: float = setting(
        128.0,
        "Send weights in buckets of up to this many MiB during a weight sync. A larger tensor gets a bucket of its "
        "own.",
        above=0,
    )
    hang_minutes: float = setting(10.0, "Replace a server that has not answered for this many minutes.", above=0)
    max_restarts: int = setting(
        3,
        "Replace lost servers at most this many times during any one rollout, evaluation or weight sync. One more "
        "loss stops the run.",
        at_least=0,
    )

    @property
    def extra_prompt_count(self) -> int:
        """`extra_prompts`, with `auto` resolved."""
        return (self.prompts + 1) // 2 if self.extra_prompts == "auto" else self.extra_prompts

    @property
    def server_count(self) -> int:
        """The number of engines. In a job's config, placement has already replaced `auto` with a number."""
        return 1 if self.servers == "auto" else self.servers
