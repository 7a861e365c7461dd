"""The local engine's linear attention, which keeps a state for each prompt and then for each unfinished row."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.platform.delta_rule import DeltaInputs, run_one_token, run_sequences


class LinearStates:
    """Holds each layer's delta rule states, and the last inputs of its convolution."""

    def __init__(self, prompt_lengths: list[int]) -> None:
        self._lengths = prompt_lengths
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # [prompts or rows, channels, window - 1], and the states.

    def prefill(self, prompts: range, module: Any, hidden: Tensor) -> Tensor:
        """Run whole prompts, which are packed end to end in [1, tokens, hidden], and keep their last states."""
        lengths, kept = [self._lengths[n] for n in prompts], module.conv_kernel_size - 1
        padded = [F.pad(prompt.T, (kept, 0)) for prompt in module.in_proj_qkv(hidden[0]).split(lengths)]
        mixed = torch.cat([F.conv1d(prompt, module.conv1d.weight, groups=len(prompt)).T for prompt in padded])
        output, states = run_sequences(_delta_inputs(module, mixed, hidden[0]), None, lengths)
        history = torch.stack([prompt[:, prompt.shape[1] - kept :] for prompt in padded])
        if earlier := self._layers.get(module.layer_idx):
            history, states = torch.cat([earlier[0], history]), torch.cat([earlier[1], states])
        self._layers[module.layer_idx] = history, states
        return _project(module, output, hidden)

    def decode(self, module: Any, hidden: Tensor) -> Tensor:
        """Run one token of each unfinished row, [rows, 1, hidden]."""
        history, states = self._layers[module.layer_idx]
        window = torch.cat([history, module.in_proj_qkv(hidden).mT], 2)
        mixed = (window.float() * module.conv1d.weight[:, 0]).sum(2).to(hidden.dtype)
        output, states = run_one_token(_delta_inputs(module, mixed, hidden[:, 0]), states)
        self._layers[module.layer_idx] = window[:, :, 1:], states
        return _project(module, output, hidden)

    def select(self, numbers: list[int]) -> None:
        """Go on with the states of these prompts or rows. A number may repeat."""
        for layer, (history, states) in self._layers.items():
            self._layers[layer] = history[numbers], states[numbers]


def forward(module: Any, hidden_states: Tensor, **options: Any) -> Tensor:
    """Take the place of the `forward` of transformers' module, whose cache cannot pack prompts or drop rows."""
    output: Tensor = options["linear_attention"](module, hidden_states)
    return output


def _delta_inputs(module: Any, mixed: Tensor, hidden: Tensor) -> DeltaInputs:
    query, key, value = F.silu(mixed).split_with_sizes([module.key_dim, module.key_dim, module.value_dim], 1)
    decay = -module.A_log.float().exp() * F.softplus(module.in_proj_a(hidden).float() + module.dt_bias)
    query, key = (part.unflatten(1, (-1, module.head_k_dim)) for part in (query, key))
    rate = module.in_proj_b(hidden).float().sigmoid()
    return DeltaInputs(query, key, value.unflatten(1, (-1, module.head_v_dim)), decay, rate)


def _project(module: Any, output: Tensor, hidden: Tensor) -> Tensor:
    gated = module.norm(output, module.in_proj_z(hidden).view(output.shape))
    projected: Tensor = module.out_proj(gated.view(*hidden.shape[:2], -1))
    return projected
