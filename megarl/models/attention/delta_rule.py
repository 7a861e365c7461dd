"""The gated delta rule over a prefix tree, on flash-linear-attention's (fla's) kernel or in torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from megarl.models.attention.pieces import Level
from megarl.models.blocks.gated_delta_net import CHUNK
from megarl.platform.delta_rule import DeltaInputs, run_sequences

# Takes pieces that lie end to end, and their first states, [pieces, heads, key_dim, value_dim], or None for zeros.
# Returns the output, shaped like the values, and the pieces' last states in float32.
type DeltaRule = Callable[[DeltaInputs, Tensor | None, Level], tuple[Tensor, Tensor]]


def tree_delta_rule(rule: DeltaRule, inputs: DeltaInputs, levels: list[Level]) -> Tensor:
    """Run a tree's pieces, which are in the order of `levels`. Autograd adds up the gradients of a state's children."""
    sizes, outputs, states = [sum(level.lengths) for level in levels], [], torch.empty(0)
    for level, *parts in zip(levels, *(tensor.split(sizes) for tensor in inputs), strict=True):
        first = None if level.parents is None else states.index_select(0, level.parents)
        output, states = rule(DeltaInputs(*parts), first, level)
        outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def fla_delta_rule(inputs: DeltaInputs, states: Tensor | None, level: Level) -> tuple[Tensor, Tensor]:
    """Run one level on fla's Triton kernel. See `DeltaRule`."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, last = chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=level.bounds,
        chunk_indices=level.chunks,  # To work them out itself, fla would wait for the GPU.
        chunk_size=CHUNK,
    )
    return output[0], last


def torch_delta_rule(inputs: DeltaInputs, states: Tensor | None, level: Level) -> tuple[Tensor, Tensor]:
    """Run one level in torch, in float32. See `DeltaRule`."""
    return run_sequences(inputs, states, level.lengths)
