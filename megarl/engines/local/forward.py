"""The forward passes of one batch of the local engine: its prompts' prefill, and then a token at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.core.prefixes import sort_by_prefix
from megarl.core.records import Ints
from megarl.engines.local.cache import SharedPromptCache
from megarl.engines.local.linear_attention import LinearStates
from megarl.models.architecture import Architecture

ATTENTION = "megarl_shared_prompts"  # The name that `attention` is registered under in transformers.
_PREFILL_TOKENS = 1024  # The budget of one prefill pass. A longer prompt runs alone.


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Run the cache's attention. transformers calls this in each layer, with [batch, heads, tokens, head_dim]."""
    return options["attend"](module.layer_idx, query, key, value, options["scaling"]), None


class BatchForward:
    """Runs a transformers model on a batch of rows. A prefix that several rows share is prefilled once."""

    def __init__(
        self, model: Any, architecture: Architecture, contexts: list[Ints], new_tokens: int, records_routes: bool
    ) -> None:
        distinct = list({context.tobytes(): context for context in contexts}.values())
        order, shared = sort_by_prefix(distinct)
        self._model, self._prompts = model, [distinct[n] for n in order]
        numbers = {prompt.tobytes(): n for n, prompt in enumerate(self._prompts)}
        self._prompt_of, lengths = [numbers[context.tobytes()] for context in contexts], [*map(len, self._prompts)]
        # Each prompt computes at least its last token, whose hidden state gives the first logits. Linear attention has
        # a state only at a prompt's end, so there only equal prompts share.
        can_branch = not architecture.linear_attention
        self._shared = [min(length, own - 1) * can_branch for length, own in zip(shared, lengths, strict=True)]
        self._cache = SharedPromptCache(lengths, self._shared, self._prompt_of, new_tokens, model.device)
        self._states, self._live = LinearStates(lengths), list(range(len(contexts)))
        self._history_of = np.array(self._prompt_of)  # For each live row. Equal numbers mean equal tokens.
        self._routers = [model.model.layers[n].mlp.gate for n in architecture.expert_layers] if records_routes else []
        self._routes: list[list[Ints]] = []  # For each row, in parts of [tokens, layers, experts per token].

    def prefill(self) -> Tensor:
        """Return the logits of each row's first token, [rows, vocabulary]."""
        prompts, shared, last, routes = self._prompts, self._shared, list[Tensor](), list[Ints]()
        unshared = [len(prompt) - length for prompt, length in zip(prompts, shared, strict=True)]
        for chunk in _chunks(unshared):
            tokens = np.concatenate([prompts[n][shared[n] :] for n in chunk])
            positions = np.concatenate([np.arange(shared[n], len(prompts[n])) for n in chunk])
            ends = np.cumsum([unshared[n] for n in chunk])
            attend, linear_attention = partial(self._cache.prefill, chunk), partial(self._states.prefill, chunk)
            hidden, chosen = self._run([tokens], [positions], attend, linear_attention)
            last.append(hidden[0, ends - 1])
            for n, own in zip(chunk, np.split(chosen, ends[:-1]), strict=True):
                routes.append(np.concatenate([routes[-1][: shared[n]], own]) if shared[n] else own)
        self._routes = [[routes[n]] for n in self._prompt_of]
        self._states.select(self._prompt_of)
        logits: Tensor = self._model.lm_head(torch.cat(last))[self._prompt_of]
        return logits

    def step(self, unfinished: list[int], tokens: list[int], positions: list[int]) -> Tensor:
        """Run a token of each row that goes on, and return the next logits. `unfinished` indexes the last logits."""
        self._cache.advance(unfinished)
        if len(unfinished) < len(self._live):
            self._states.select(unfinished)
            self._live = [self._live[row] for row in unfinished]
        # Rows that have sampled the same tokens so far share their matmuls. Each still has a cache of its own.
        histories = np.c_[self._history_of[unfinished], tokens]
        _, firsts, self._history_of = np.unique(histories, True, True, axis=0)
        distinct, by_row = (torch.from_numpy(rows).to(self._model.device) for rows in (firsts, self._history_of))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            return self._cache.decode(layer, query[by_row], key[by_row], value[by_row], scale)[distinct]

        def linear_attention(module: Any, hidden: Tensor) -> Tensor:
            return self._states.decode(module, hidden[by_row])[distinct]

        hidden, chosen = self._run(np.c_[tokens][firsts], np.c_[positions][firsts], attend, linear_attention)
        if self._routers:
            for row, own in zip(self._live, chosen[self._history_of], strict=True):
                self._routes[row].append(own[None])
        logits: Tensor = self._model.lm_head(hidden[:, 0])[by_row]
        return logits

    def routes(self, row: int) -> Ints | None:
        """Return the experts of every token that a row has run, if they are recorded."""
        return np.concatenate(self._routes[row]) if self._routers else None

    def _run(self, tokens: Any, positions: Any, attend: Any, linear_attention: Any) -> tuple[Tensor, Ints]:
        """Return the last hidden states, and the recorded routers' choices as [tokens, layers, experts per token]."""
        model, chosen = self._model, list[Tensor]()
        ids, position_ids = (torch.tensor(np.array(x), device=model.device).long() for x in (tokens, positions))

        def record(_router: Any, _inputs: Any, output: tuple[Tensor, Tensor, Tensor]) -> None:
            _logits, _weights, experts = output
            chosen.append(experts)

        hooks = [router.register_forward_hook(record) for router in self._routers]
        try:
            options = {"use_cache": False, "attend": attend, "linear_attention": linear_attention}
            hidden = model.model(ids, position_ids=position_ids, **options).last_hidden_state
        finally:
            for hook in hooks:
                hook.remove()
        return hidden, torch.stack(chosen, 1).cpu().numpy() if chosen else np.zeros((ids.numel(), 0, 0), int)


def _chunks(lengths: list[int]) -> Iterator[range]:
    """Yield ranges of consecutive prompts that fit in one prefill pass."""
    start = total = 0
    for number, length in enumerate(lengths):
        if total and total + length > _PREFILL_TOKENS:
            yield range(start, number)
            start, total = number, 0
        total += length
    yield range(start, len(lengths))
