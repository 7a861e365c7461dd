"""The local engine's KV cache, which stores each prompt once, and the attention over it."""

from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor


class SharedPromptCache:
    """Holds the keys and values of a batch: each prompt's once, and those of each unfinished row's sampled tokens.

    Each layer with softmax attention has a key buffer and a value buffer for both, of [prompts or rows, kv_heads,
    tokens, head_dim]. They are made at its first prefill, since their sizes depend on the kind of attention.
    """

    def __init__(
        self, prompt_lengths: list[int], shared: list[int], prompt_of: list[int], new_tokens: int, device: torch.device
    ) -> None:
        """Prompt n copies its first `shared[n]` tokens from prompt n - 1. Row r continues prompt `prompt_of[r]`."""
        self._prompts: dict[int, list[Tensor]] = {}
        self._outputs: dict[int, list[Tensor]] = {}
        self._new_tokens, self._device = new_tokens, device
        self._lengths, self._shared, self._used = prompt_lengths, shared, 0
        lengths = torch.tensor(prompt_lengths, device=device)
        self._padding = (torch.arange(max(prompt_lengths), device=device) >= lengths[:, None])[:, None, None]
        self._assign_slots(prompt_of)

    def prefill(self, prompts: range, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Cache the prompts' unshared tokens, which are packed end to end, and return their attention output.

        The inputs are [1, heads or kv_heads, tokens, head_dim], and the output is [1, tokens, heads, head_dim].
        """
        if layer not in self._prompts:
            prompt_count, longest, rows = len(self._lengths), max(self._lengths), len(self._prompt_of)
            self._prompts[layer] = [x.new_zeros(prompt_count, x.shape[1], longest, x.shape[3]) for x in (key, value)]
            self._outputs[layer] = [x.new_empty(rows, x.shape[1], self._new_tokens, x.shape[3]) for x in (key, value)]
        lengths, outputs = [self._lengths[n] - self._shared[n] for n in prompts], []
        for n, q, k, v in zip(prompts, *(x.split(lengths, 2) for x in (query, key, value)), strict=True):
            shared, length = self._shared[n], self._lengths[n]
            for cache, new in zip(self._prompts[layer], (k, v), strict=True):
                cache[n, :, :shared], cache[n, :, shared:length] = cache[n - 1, :, :shared], new[0]
            visible = q.new_ones(length - shared, length, dtype=torch.bool).tril_(shared) if shared else None
            k, v = (cache[n, None, :, :length] for cache in self._prompts[layer])
            outputs.append(
                F.scaled_dot_product_attention(q, k, v, visible, is_causal=not shared, scale=scale, enable_gqa=True)
            )
        return torch.cat(outputs, 2).transpose(1, 2)

    def decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Cache one new token for each unfinished row, and return its attention output.

        The inputs are [rows, heads or kv_heads, 1, head_dim], and the output is [rows, 1, heads, head_dim].
        """
        rows, heads, _, head_dim = query.shape
        outputs = [cache[:rows, :, : self._used] for cache in self._outputs[layer]]
        outputs[0][:, :, -1:], outputs[1][:, :, -1:] = key, value
        prompt_keys, prompt_values = self._prompts[layer]
        query = query.reshape(rows, key.shape[1], -1, head_dim) * scale
        on_prompt = self._by_row((self._by_prompt(query) @ prompt_keys.mT).masked_fill_(self._padding, -torch.inf))
        weights = torch.cat([on_prompt, query @ outputs[0].mT], -1).softmax(-1, dtype=torch.float32).to(query.dtype)
        on_prompt, on_output = weights.split([on_prompt.shape[-1], self._used], -1)
        output = self._by_row(self._by_prompt(on_prompt) @ prompt_values) + on_output @ outputs[1]
        return output.reshape(rows, 1, heads, -1)

    def advance(self, unfinished: list[int]) -> None:
        """Keep only the rows in `unfinished`, and make room for their next token."""
        if len(unfinished) < len(self._prompt_of):
            for cache in chain(*self._outputs.values()):
                cache[: len(unfinished), :, : self._used] = cache[unfinished, :, : self._used]
            self._assign_slots([self._prompt_of[row] for row in unfinished])
        self._used += 1

    def _assign_slots(self, prompt_of: list[int]) -> None:
        """Give each row a slot in a [prompts, width] grid, so that one matmul serves all rows of a prompt."""
        taken, slots = [0] * len(self._lengths), []
        for prompt in prompt_of:
            slots.append(taken[prompt])
            taken[prompt] += 1
        self._prompt_of, self._width = prompt_of, max(taken)
        self._grid = tuple(torch.tensor(axis, device=self._device) for axis in (prompt_of, slots))

    def _by_prompt(self, rows: Tensor) -> Tensor:
        """Scatter [rows, kv_heads, group, n] into [prompts, kv_heads, width * group, n], padded with zeros."""
        grid = rows.new_zeros(len(self._lengths), rows.shape[1], self._width, *rows.shape[2:])
        grid[self._grid[0], :, self._grid[1]] = rows
        return grid.flatten(2, 3)

    def _by_row(self, grid: Tensor) -> Tensor:
        """Undo `_by_prompt`."""
        return grid.unflatten(2, (self._width, -1))[self._grid[0], :, self._grid[1]]
