"""The local engine's attention, over a cache that holds each prompt once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class SharedPromptCache:
    """Keys and values: a prompt's once, however many rows continue it, and each live row's own."""

    def __init__(
        self, model: Any, prompt_lengths: list[int], shared: list[int], prompt_of: list[int], new_tokens: int
    ) -> None:
        """Each prompt takes its first `shared` tokens from the one before it."""
        layer = model.model.layers[0].self_attn
        layers, heads = model.config.num_hidden_layers, model.config.num_key_value_heads
        like = layer.q_proj.weight
        self._prompts = like.new_zeros(layers, 2, len(prompt_lengths), heads, max(prompt_lengths), layer.head_dim)
        self._own = like.new_empty(layers, 2, len(prompt_of), heads, new_tokens, layer.head_dim)
        self._lengths, self._shared, self._used = prompt_lengths, shared, 0
        lengths = torch.tensor(prompt_lengths, device=like.device)
        self._padding = (torch.arange(max(prompt_lengths), device=like.device) >= lengths[:, None])[:, None, None]
        self._seat(prompt_of)

    def prefill(self, prompts: range, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """For the prompts' unshared tokens, packed end to end."""
        lengths, outputs, cache = [self._lengths[n] - self._shared[n] for n in prompts], [], self._prompts[layer]
        for n, q, k, v in zip(prompts, *(x.split(lengths, 2) for x in (query, key, value)), strict=True):
            shared, length = self._shared[n], self._lengths[n]
            cache[:, n, :, shared:length], visible = torch.cat([k, v]), None
            if shared:
                cache[:, n, :, :shared] = cache[:, n - 1, :, :shared]
                visible = q.new_ones(length - shared, length, dtype=torch.bool).tril_(shared)
            k, v = cache[:, n, None, :, :length]
            outputs.append(F.scaled_dot_product_attention(q, k, v, visible, is_causal=not shared, enable_gqa=True))
        return torch.cat(outputs, 2).transpose(1, 2)

    def decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """For one new token in each live row."""
        rows, heads, _, head_dim = query.shape
        own = self._own[layer, :, :rows, :, : self._used]
        own[0, :, :, -1:], own[1, :, :, -1:] = key, value
        prompt_keys, prompt_values = self._prompts[layer]
        query = query.reshape(rows, key.shape[1], -1, head_dim) * head_dim**-0.5
        on_prompt = self._by_row((self._by_prompt(query) @ prompt_keys.mT).masked_fill_(self._padding, -torch.inf))
        weights = torch.cat([on_prompt, query @ own[0].mT], -1).softmax(-1, dtype=torch.float32).to(query.dtype)
        on_prompt, on_own = weights.split([on_prompt.shape[-1], self._used], -1)
        output = self._by_row(self._by_prompt(on_prompt) @ prompt_values) + on_own @ own[1]
        return output.reshape(rows, 1, heads, head_dim)

    def advance(self, staying: list[int]) -> None:
        """Drop the finished rows, and make room for a token."""
        if len(staying) < len(self._prompt_of):
            for layer in self._own:
                layer[:, : len(staying), :, : self._used] = layer[:, staying, :, : self._used]
            self._seat([self._prompt_of[row] for row in staying])
        self._used += 1

    def _seat(self, prompt_of: list[int]) -> None:
        """Give each row a seat in a [prompts, rows of a prompt] grid."""
        taken, seats = [0] * len(self._lengths), []
        for prompt in prompt_of:
            seats.append(taken[prompt])
            taken[prompt] += 1
        self._prompt_of, self._width = prompt_of, max(taken)
        self._grid = tuple(torch.tensor(axis, device=self._own.device) for axis in (prompt_of, seats))

    def _by_prompt(self, rows: Tensor) -> Tensor:
        grid = rows.new_zeros(len(self._lengths), rows.shape[1], self._width, *rows.shape[2:])
        grid[self._grid[0], :, self._grid[1]] = rows
        return grid.flatten(2, 3)

    def _by_row(self, grid: Tensor) -> Tensor:
        return grid.unflatten(2, (self._width, -1))[self._grid[0], :, self._grid[1]]
