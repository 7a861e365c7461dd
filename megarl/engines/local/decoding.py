"""A batched sampling loop on a transformers model. A prefix that several prompts share is prefilled once."""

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

ATTENTION = "megarl_shared_prompts"  # The name that `attention` is registered under in transformers.
_PREFILL_TOKENS = 1024  # The budget of one prefill pass. A longer prompt runs alone.


@dataclass(frozen=True)
class Request:
    """One response to sample, with the tokens that it has so far."""

    prompt_ids: Ints
    sampling: Sampling
    seed: int
    output: list[tuple[int, float, int]] = field(default_factory=list)  # (token, log-prob, weight version)

    @property
    def context(self) -> Ints:
        """The prompt and the output so far, which a request continues from after a weight update."""
        return np.concatenate([self.prompt_ids, np.array([token for token, *_ in self.output], np.int32)])


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Run the cache's attention. transformers calls this in each layer, with [batch, heads, tokens, head_dim]."""
    return options["attend"](module.layer_idx, query, key, value), None


@torch.inference_mode()
def decode(
    model: Any, tokenizer: Any, requests: Sequence[Request], version: int, cancelled: Event
) -> Iterator[tuple[int, Row]]:
    """Sample the requests as one batch, and yield each one's index and row as soon as it ends.

    Once `cancelled` is set, this returns early. Unfinished requests keep their tokens, and can be passed in again.
    """
    contexts = [request.context for request in requests]
    distinct = list({context.tobytes(): context for context in contexts}.values())
    order, shared = sort_by_prefix(distinct)
    prompts = [distinct[n] for n in order]
    numbers = {prompt.tobytes(): n for n, prompt in enumerate(prompts)}
    prompt_of = [numbers[context.tobytes()] for context in contexts]
    # Each prompt computes at least its last token, whose hidden state gives the first logits.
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
        lengths = [len(requests[n].prompt_ids) + len(outputs[n]) for n in live]
        unfinished = []
        for row, sampled in enumerate(_sample(logits, [requests[n] for n in live], lengths)):
            request, output = requests[live[row]], outputs[live[row]]
            output.append((*sampled, version))
            has_stopped = _has_stopped(output, request.sampling, tokenizer)
            if has_stopped or len(output) == request.sampling.max_new_tokens:
                ids, logprobs, versions = np.array(output).T
                columns = ids.astype(np.int32), logprobs.astype(np.float32)
                yield live[row], Row(request.prompt_ids, *columns, not has_stopped, versions.astype(np.int32))
            else:
                unfinished.append(row)
        if not unfinished:
            return
        cache.advance(unfinished)
        live = [live[row] for row in unfinished]
        hidden = hidden_states(
            [[outputs[n][-1][0]] for n in live], [[lengths[row]] for row in unfinished], cache.decode
        )
        logits = model.lm_head(hidden[:, 0])


def _has_stopped(output: list[tuple[int, float, int]], sampling: Sampling, tokenizer: Any) -> bool:
    if output[-1][0] in sampling.stop_ids:
        return True
    if not sampling.stop_strings:
        return False
    tail = tokenizer.decode([token for token, *_ in output[-stop_window(sampling) :]])
    return any(text in tail for text in sampling.stop_strings)


def _chunks(lengths: list[int]) -> Iterator[range]:
    """Yield ranges of consecutive prompts that fit in one prefill pass."""
    start = total = 0
    for number, length in enumerate(lengths):
        if total and total + length > _PREFILL_TOKENS:
            yield range(start, number)
            start, total = number, 0
        total += length
    yield range(start, len(lengths))


def _sample(logits: Tensor, requests: list[Request], positions: list[int]) -> Iterator[tuple[int, float]]:
    """Sample from logits of [rows, vocabulary]. Return each row's token, and its log-prob before top-p and top-k."""
    temperatures = logits.new_tensor([[r.sampling.temperature or 1.0] for r in requests], dtype=torch.float32)
    logprobs = (logits / temperatures).log_softmax(-1)
    weights = logprobs.exp()
    for row, request in zip(weights, requests, strict=True):
        _apply_top_k_top_p(row, request.sampling)
    # SGLang seeds a draw with the position of the token before it, and both engines must draw the same tokens.
    tokens = draw(weights, [request.seed for request in requests], [position - 1 for position in positions])
    return zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True)


def _apply_top_k_top_p(probabilities: Tensor, sampling: Sampling) -> None:
    """Zero the tokens that may not be sampled, in place. A temperature of 0 keeps only the likeliest."""
    top_k = 1 if sampling.temperature == 0 else sampling.top_k
    if top_k or sampling.top_p < 1:
        largest, ids = probabilities.topk(min(top_k or len(probabilities), len(probabilities)))
        probabilities.zero_()[ids] = largest * (largest.cumsum(0) - largest <= sampling.top_p)
