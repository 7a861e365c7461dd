"""A batched sampling loop on a transformers model. What prompts begin with in common is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.core.prefixes import sort_by_prefix
from megarl.core.records import Ints, Row, Sampling
from megarl.engines.interface import stop_window
from megarl.engines.local.cache import SharedPromptCache
from megarl.platform.seeded_sampling import draw

ATTENTION = "megarl_shared_prompts"
_PREFILL_TOKENS = 1024


@dataclass(frozen=True)
class Request:
    prompt_ids: Ints
    sampling: Sampling
    seed: int
    output: list[tuple[int, float, int]] = field(default_factory=list)  # Each token, its log-prob and its version.

    @property
    def context(self) -> Ints:
        """After an update, a request goes on from the tokens that it has."""
        return np.concatenate([self.prompt_ids, np.array([token for token, *_ in self.output], np.int32)])


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls in each layer. Inputs are [batch, heads, tokens, head_dim]."""
    return options["attend"](module.layer_idx, query, key, value), None


@torch.inference_mode()
def decode(
    model: Any, tokenizer: Any, requests: Sequence[Request], version: int, cancelled: Event
) -> Iterator[tuple[int, Row]]:
    """Yields each request's number and row as soon as it ends."""
    contexts = [request.context for request in requests]
    distinct = list({context.tobytes(): context for context in contexts}.values())
    order, shared = sort_by_prefix(distinct)
    prompts = [distinct[n] for n in order]
    numbers = {prompt.tobytes(): n for n, prompt in enumerate(prompts)}
    prompt_of = [numbers[context.tobytes()] for context in contexts]
    shared = [min(length, len(prompt) - 1) for length, prompt in zip(shared, prompts, strict=True)]
    new_tokens = max(request.sampling.max_new_tokens - len(request.output) for request in requests)
    cache = SharedPromptCache(model, [*map(len, prompts)], shared, prompt_of, new_tokens)

    def hidden_states(tokens: Any, positions: Any, attend: Any) -> Tensor:
        ids, position_ids = (
            torch.tensor(np.array(x), dtype=torch.long, device=model.device) for x in (tokens, positions)
        )
        output: Tensor = model.model(ids, position_ids=position_ids, use_cache=False, attend=attend).last_hidden_state
        return output

    last, unshared = [], [len(prompt) - length for prompt, length in zip(prompts, shared, strict=True)]
    for chunk in _chunks(unshared):
        tokens = np.concatenate([prompts[n][shared[n] :] for n in chunk])
        positions = np.concatenate([np.arange(shared[n], len(prompts[n])) for n in chunk])
        ends = np.cumsum([unshared[n] for n in chunk]) - 1
        last.append(hidden_states([tokens], [positions], partial(cache.prefill, chunk))[0, ends])
    logits = model.lm_head(torch.cat(last))[prompt_of]

    live = list(range(len(requests)))
    outputs = [request.output for request in requests]
    while not cancelled.is_set():
        at = [len(requests[n].prompt_ids) + len(outputs[n]) for n in live]
        staying = []
        for row, sampled in enumerate(_sample(logits, [requests[n] for n in live], at)):
            request, output = requests[live[row]], outputs[live[row]]
            output.append((*sampled, version))
            has_stopped = _has_stopped(output, request.sampling, tokenizer)
            if has_stopped or len(output) == request.sampling.max_new_tokens:
                ids, logprobs, versions = np.array(output).T
                columns = ids.astype(np.int32), logprobs.astype(np.float32)
                yield live[row], Row(request.prompt_ids, *columns, not has_stopped, versions.astype(np.int32))
            else:
                staying.append(row)
        if not staying:
            return
        cache.advance(staying)
        live = [live[row] for row in staying]
        hidden = hidden_states([[outputs[n][-1][0]] for n in live], [[at[row]] for row in staying], cache.decode)
        logits = model.lm_head(hidden[:, 0])


def _has_stopped(output: list[tuple[int, float, int]], sampling: Sampling, tokenizer: Any) -> bool:
    if output[-1][0] in sampling.stop_ids:
        return True
    if not sampling.stop_strings:
        return False
    tail = tokenizer.decode([token for token, *_ in output[-stop_window(sampling) :]])
    return any(text in tail for text in sampling.stop_strings)


def _chunks(lengths: list[int]) -> Iterator[range]:
    start = total = 0
    for number, length in enumerate(lengths):
        if total and total + length > _PREFILL_TOKENS:
            yield range(start, number)
            start, total = number, 0
        total += length
    yield range(start, len(lengths))


def _sample(logits: Tensor, requests: list[Request], positions: list[int]) -> Iterator[tuple[int, float]]:
    temperatures = logits.new_tensor([[r.sampling.temperature or 1.0] for r in requests], dtype=torch.float32)
    logprobs = (logits / temperatures).log_softmax(-1)
    weights = logprobs.exp()
    for row, request in zip(weights, requests, strict=True):
        _truncate(row, request.sampling)
    # SGLang numbers a draw by the token before it.
    tokens = draw(weights, [request.seed for request in requests], [position - 1 for position in positions])
    return zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True)


def _truncate(probabilities: Tensor, sampling: Sampling) -> None:
    top_k = 1 if sampling.temperature == 0 else sampling.top_k
    if top_k or sampling.top_p < 1:
        largest, ids = probabilities.topk(min(top_k or len(probabilities), len(probabilities)))
        probabilities.zero_()[ids] = largest * (largest.cumsum(0) - largest <= sampling.top_p)
