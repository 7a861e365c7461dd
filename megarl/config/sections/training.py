"""The `train`, `optim` and `parallel` sections of a config."""

from dataclasses import dataclass
from typing import Literal

from megarl.config.sections.setting import Auto, setting


@dataclass
class TrainConfig:
    """These settings size the trainer's batches, and trade its speed against its memory. See [Memory](memory.md)."""

    minibatch_rows: int | None = setting(
        None,
        "Take one optimizer step for this many consecutive rows. It counts rows, not prompts. `null` takes one step "
        "on the whole rollout.",
        at_least=1,
    )
    passes: int = setting(
        1, "Go through each rollout's mini-batches this many times, in the same order. A critic does too.", at_least=1
    )
    max_tokens: int | Auto = setting(
        "auto",
        "Pack at most this many tokens into a micro-batch, for each context-parallel rank. A longer row runs alone. "
        "This changes speed and memory, not the result. `auto` is [the fastest size that "
        "fits](memory.md#the-size-of-micro-batches).",
        at_least=1,
    )
    share_prefixes: bool = setting(
        True, "Compute the tokens that several rows start with, such as a group's prompt, only once in a micro-batch."
    )
    routing_replay: bool | Auto = setting(
        False,
        "Send each token through the experts that the sampler chose for it, in place of the policy's own choice. "
        "`auto` does so if the model has experts, unless `rollout.replay` has rows that were saved without routes.",
    )
    sampling_mask: bool = setting(
        False,
        "Normalize every log-prob over the tokens that `rollout.top_k` and `rollout.top_p` left to the sampler, so "
        "that the trained distribution is the sampled one. It needs a `rollout.top_k` of at most 1024.",
    )
    head_chunk: int | Auto = setting(
        "auto",
        "Compute the output layer's logits for this many tokens at a time, which bounds their memory. `auto` is 512 "
        "on a CPU and 4096 on a GPU.",
        at_least=1,
    )
    recompute: Literal["none", "full"] = setting(
        "none",
        "Choose the activation checkpointing. `full` keeps only each layer's input and recomputes the layer in the "
        "backward pass, which saves memory. `none` keeps all activations.",
    )
    offload_optimizer: bool = setting(False, "Offload the optimizer's state to host memory between optimizer steps.")
    offload_reference: bool = setting(
        False, "Offload the reference policy's weights to host memory between its forward passes."
    )


@dataclass
class OptimConfig:
    """These settings control AdamW and its learning rate. The schedule counts rollout steps, not optimizer steps."""

    lr: float = setting(1e-6, "Train the policy with this peak learning rate.", at_least=0)
    weight_decay: float = setting(
        0.01, "Apply this decoupled weight decay to every parameter, as `torch.optim.AdamW` does.", at_least=0
    )
    beta1: float = setting(0.9, "Decay Adam's running average of the gradient by this factor.", at_least=0, below=1)
    beta2: float = setting(
        0.999, "Decay Adam's running average of the squared gradient by this factor.", at_least=0, below=1
    )
    eps: float = setting(1e-8, "Add this epsilon to the denominator of Adam's update.", above=0)
    clip_grad: float | None = setting(
        1.0, "Clip the global gradient norm to this value. `null` does not clip.", above=0
    )
    schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant",
        "After the warm-up, keep the learning rate `constant`, or decay it to `optim.min_lr` along a `linear` or "
        "`cosine` curve.",
    )
    warmup_steps: int = setting(
        0, "Raise the learning rate linearly to `optim.lr` over this many rollout steps.", at_least=0
    )
    decay_steps: int | None = setting(
        None,
        "Finish the learning rate's decay after this many rollout steps, including the warm-up. `null` uses the "
        "length of the run.",
        at_least=1,
    )
    min_lr: float = setting(0.0, "End a `linear` or `cosine` schedule at this learning rate.", at_least=0)
    max_skipped: int = setting(
        3,
        "Stop the run after this many consecutive updates with a non-finite gradient. Each such update is skipped.",
        at_least=1,
    )


@dataclass
class ParallelConfig:
    """These settings split the trainer over its ranks. They change speed and memory, not the result."""

    tp: int = setting(1, "Split each layer over this many ranks, with tensor parallelism.", at_least=1)
    pp: int = setting(1, "Split the layers over this many ranks, with pipeline parallelism.", at_least=1)
    cp: int = setting(1, "Split each micro-batch's tokens over this many ranks, with context parallelism.", at_least=1)
    ep: int = setting(1, "Split each layer's experts over this many ranks, with expert parallelism.", at_least=1)
    dp: int | Auto = setting(
        "auto",
        "Train this many data-parallel replicas. `auto` uses all the ranks that the other sizes leave. When `megarl "
        "train` starts CPU ranks, it starts as few as the layout allows.",
        at_least=1,
    )
    vpp: int = setting(
        1, "Give each pipeline rank this many virtual stages, for Megatron's interleaved schedule.", at_least=1
    )
    stage_layers: list[int] | None = setting(
        None,
        "Put these numbers of layers on the pipeline's stages, of which there are `parallel.pp` times `parallel.vpp`. "
        "`null` splits the layers as evenly as possible.",
        at_least=1,
    )
    sequence_parallel: bool | Auto = setting(
        "auto",
        "Split the norms and residuals along the sequence over the tensor-parallel ranks. `auto` is `true` when "
        "`parallel.tp` is above 1, on a GPU or for a model with experts.",
    )
    overlap: bool | Auto = setting(
        "auto",
        "Overlap the data-parallel gradient reduction with an update's last backward pass. `auto` is `true` on a GPU "
        "and `false` on a CPU.",
    )
