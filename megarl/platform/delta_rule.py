"""The gated delta rule, in plain torch, which the trainer and both engines run where they have no kernel for it.

Each head has a state S of [key_dim, value_dim]. With its query and key scaled to length 1, a token does this:

    S = exp(decay) S
    S = S + key (rate (value - S' key))'
    output = S' query / sqrt(key_dim)
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_CHUNK = 64
_LENGTH_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    """What each token gives the delta rule."""

    query: Tensor  # [tokens, key heads, key_dim]
    key: Tensor  # [tokens, key heads, key_dim]
    value: Tensor  # [tokens, heads, value_dim]
    decay: Tensor  # [tokens, heads], float32: fla's `g`, the logarithm of the share of the state that stays.
    rate: Tensor  # [tokens, heads]: fla's `beta`, how far the state moves towards the token's value, 0 to 1.


def run_sequences(inputs: DeltaInputs, states: Tensor | None, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """Run sequences that lie end to end, a chunk of each at a time, from `states` or else from zeros.

    Return the output, shaped like the values, and the last states: [sequences, heads, key_dim, value_dim], in float32.
    """
    parts = _by_value_head(inputs)
    widths, (_, heads, value_dim) = [part.shape[-1] for part in parts], inputs.value.shape
    chunks = [sequence.split(_CHUNK) for sequence in torch.cat(parts, -1).split(lengths)]
    if states is None:
        states = parts[0].new_zeros(len(lengths), heads, widths[0], value_dim)
    current, outputs = list(states.float().unbind()), [list[Tensor]() for _ in lengths]
    for step in range(max(map(len, chunks))):
        active = [n for n, own in enumerate(chunks) if step < len(own)]
        # A padding token has no decay and a rate of 0, so it leaves the state as it is.
        batch = pad_sequence([chunks[n][step] for n in active], batch_first=True).transpose(1, 2)
        results = _run_chunk(torch.stack([current[n] for n in active]), *batch.split(widths, -1))
        for n, output, state in zip(active, *(result.unbind() for result in results), strict=True):
            outputs[n].append(output[:, : len(chunks[n][step])].transpose(0, 1))
            current[n] = state
    return torch.cat([part for own in outputs for part in own]).to(inputs.value.dtype), torch.stack(current)


def run_one_token(inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
    """Run one token of each sequence, as in decoding. The results are those of `run_sequences`."""
    query, key, value, decay, rate = (part[:, :, None] for part in _by_value_head(inputs))
    states = states * decay.exp()
    states = states.addcmul_(key.mT, rate * (value - key @ states))
    return (query @ states)[:, :, 0].to(inputs.value.dtype), states


def _by_value_head(inputs: DeltaInputs) -> list[Tensor]:
    """Return each input as [tokens, heads, channels] in float32, with the queries and keys scaled."""

    def unit(heads: Tensor) -> Tensor:
        heads = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + _LENGTH_EPSILON)
        return heads.repeat_interleave(inputs.value.shape[1] // heads.shape[1], 1)

    query, key, value, decay, rate = (tensor.float() for tensor in inputs)
    return [unit(query) * query.shape[-1] ** -0.5, unit(key), value, decay[..., None], rate[..., None]]


def _run_chunk(states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return a chunk's outputs and last states. Each input is [sequences, heads, tokens, channels].

    What a token writes depends linearly on what the earlier ones wrote, so one triangular solve gives all the writes.
    """
    query, key, value, decay, rate = inputs
    total, tokens = decay.cumsum(2), key.shape[2]
    is_later = torch.ones(tokens, tokens, dtype=torch.bool, device=key.device).triu(1)
    kept = (total - total.mT).masked_fill(is_later, -torch.inf).exp()  # [i, j]: what token i has left of j's write.
    of_state = total.exp()
    errors = rate * (value - of_state * (key @ states))
    writes = torch.linalg.solve_triangular(rate * kept * (key @ key.mT), errors, upper=False, unitriangular=True)
    output = of_state * (query @ states) + (kept * (query @ key.mT)) @ writes
    return output, of_state[:, :, -1:] * states + (kept[:, :, -1:] * key.mT) @ writes
