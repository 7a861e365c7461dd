"""The local engine's KV cache, which stores each prompt once, and the attention over it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class SharedPromptCache:
    """Holds the keys and values of a batch: each prompt's once, and those of each unfinished row's sampled tokens.

    Both buffers are [layers, 2 (key and value), prompts or rows, kv_heads, tokens, head_dim].
    """

    def __init__(
        self, model: Any, prompt_lengths: list[int], shared: list[int], prompt_of: list[int], new_tokens: int
    ) -> None:
        """Prompt n copies its first `shared[n]` tokens from prompt n - 1. Row r continues prompt `prompt_of[r]`."""
        layer = model.model.layers[0].self_attn
        layers, heads = model.config.num_hidden_layers, model.config.num_key_value_heads
        like = layer.q_proj.weight
        self._prompts = like.new_zeros(layers, 2, len(prompt_lengths), heads, max(prompt_lengths), layer.head_dim)
        self._outputs = like.new_empty(layers, 2, len(prompt_of), heads, new_tokens, layer.head_dim)
        self._lengths, self._shared, self._used = prompt_lengths, shared, 0
        lengths = torch.tensor(prompt_lengths, device=like.device)
        self._padding = (torch.arange(max(prompt_lengths), device=like.device) >= lengths[:, None])[:, None, None]
        self._assign_slots(prompt_of)

    def prefill(self, prompts: range, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Cache the prompts' unshared tokens, which are packed end to end, and return their attention output.

        The inputs are [1, heads or kv_heads, tokens, head_dim], and the output is [1, tokens, heads, head_dim].
        """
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
        """Cache one new token for each unfinished row, and return its attention output.

        The inputs are [rows, heads or kv_heads, 1, head_dim], and the output is [rows, 1, heads, head_dim].
        """
        rows, heads, _, head_dim = query.shape
        outputs = self._outputs[layer, :, :rows, :, : self._used]
        outputs[0, :, :, -1:], outputs[1, :, :, -1:] = key, value
        prompt_keys, prompt_values = self._prompts[layer]
        query = query.reshape(rows, key.shape[1], -1, head_dim) * head_dim**-0.5
        on_prompt = self._by_row((self._by_prompt(query) @ prompt_keys.mT).masked_fill_(self._padding, -torch.inf))
        weights = torch.cat([on_prompt, query @ outputs[0].mT], -1).softmax(-1, dtype=torch.float32).to(query.dtype)
        on_prompt, on_output = weights.split([on_prompt.shape[-1], self._used], -1)
        output = self._by_row(self._by_prompt(on_prompt) @ prompt_values) + on_output @ outputs[1]
        return output.reshape(rows, 1, heads, head_dim)

    def advance(self, unfinished: list[int]) -> None:
        """Keep only the rows in `unfinished`, and make room for their next token."""
        if len(unfinished) < len(self._prompt_of):
            for layer in self._outputs:
                layer[:, : len(unfinished), :, : self._used] = layer[:, unfinished, :, : self._used]
            self._assign_slots([self._prompt_of[row] for row in unfinished])
        self._used += 1

    def _assign_slots(self, prompt_of: list[int]) -> None:
        """Give each row a slot in a [prompts, width] grid, so that one matmul serves all rows of a prompt."""
        taken, slots = [0] * len(self._lengths), []
        for prompt in prompt_of:
            slots.append(taken[prompt])
            taken[prompt] += 1
        self._prompt_of, self._width = prompt_of, max(taken)
        self._grid = tuple(torch.tensor(axis, device=self._outputs.device) for axis in (prompt_of, slots))

    def _by_prompt(self, rows: Tensor) -> Tensor:
        """Scatter [rows, kv_heads, group, n] into [prompts, kv_heads, width * group, n], padded with zeros."""
        grid = rows.new_zeros(len(self._lengths), rows.shape[1], self._width, *rows.shape[2:])
        grid[self._grid[0], :, self._grid[1]] = rows
        return grid.flatten(2, 3)

    def _by_row(self, grid: Tensor) -> Tensor:
        """Undo `_by_prompt`."""
        return grid.unflatten(2, (self._width, -1))[self._grid[0], :, self._grid[1]]
