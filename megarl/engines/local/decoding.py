"""A batched sampling loop on a transformers model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.core.records import Ints, Row, Sampling
from megarl.core.routes import compact_routes
from megarl.core.sampling_masks import mask_fields
from megarl.engines.interface import EngineSettings, stop_window
from megarl.engines.local.forward import BatchForward
from megarl.platform.seeded_sampling import draw


@dataclass(frozen=True)
class Request:
    """One response to sample, with the tokens that it has so far."""

    prompt_ids: Ints
    sampling: Sampling
    seed: int
    output: list[tuple[int, float, int]] = field(default_factory=list)  # (token, log-prob, weight version)
    kept: list[tuple[list[int], float]] = field(default_factory=list)  # With masks: (ids, log-prob among them)

    @property
    def context(self) -> Ints:
        """The prompt and the output so far, which a request continues from after a weight update."""
        return np.concatenate([self.prompt_ids, np.array([token for token, *_ in self.output], np.int32)])


@torch.inference_mode()
def decode(
    model: Any, tokenizer: Any, settings: EngineSettings, requests: Sequence[Request], version: int, cancelled: Event
) -> Iterator[tuple[int, Row]]:
    """Sample the requests as one batch, and yield each one's index and row as soon as it ends.

    Once `cancelled` is set, this returns early. Unfinished requests keep their tokens, and can be passed in again.
    """
    architecture = settings.model.architecture
    new_tokens = max(request.sampling.max_new_tokens - len(request.output) for request in requests)
    contexts = [request.context for request in requests]
    forward = BatchForward(model, architecture, contexts, new_tokens, settings.returns_routes)
    logits = forward.prefill()

    live = list(range(len(requests)))
    outputs = [request.output for request in requests]
    while not cancelled.is_set():
        lengths = [len(requests[n].prompt_ids) + len(outputs[n]) for n in live]
        unfinished = []
        for row, sampled in enumerate(_sample(logits, [requests[n] for n in live], lengths, settings.returns_masks)):
            request, output = requests[live[row]], outputs[live[row]]
            output.append((*sampled, version))
            has_stopped = _has_stopped(output, request.sampling, tokenizer)
            if has_stopped or len(output) == request.sampling.max_new_tokens:
                ids, logprobs, versions = np.array(output).T
                columns = ids.astype(np.int32), logprobs.astype(np.float32)
                if (routes := forward.routes(live[row])) is not None and architecture.experts:
                    routes = compact_routes(routes, architecture.experts.count)
                fields = mask_fields(*zip(*request.kept, strict=True)) if request.kept else {}
                finished = Row(request.prompt_ids, *columns, not has_stopped, versions.astype(np.int32), fields, routes)
                yield live[row], finished
            else:
                unfinished.append(row)
        if not unfinished:
            return
        live = [live[row] for row in unfinished]
        logits = forward.step(unfinished, [outputs[n][-1][0] for n in live], [lengths[row] for row in unfinished])


def _has_stopped(output: list[tuple[int, float, int]], sampling: Sampling, tokenizer: Any) -> bool:
    if output[-1][0] in sampling.stop_ids:
        return True
    if not sampling.stop_strings:
        return False
    tail = tokenizer.decode([token for token, *_ in output[-stop_window(sampling) :]])
    return any(text in tail for text in sampling.stop_strings)


def _sample(
    logits: Tensor, requests: list[Request], positions: list[int], records_masks: bool
) -> Iterator[tuple[int, float]]:
    """Sample from logits of [rows, vocabulary]. Return each row's token, and its log-prob before top-p and top-k."""
    temperatures = logits.new_tensor([[r.sampling.temperature or 1.0] for r in requests], dtype=torch.float32)
    logprobs = (logits / temperatures).log_softmax(-1)
    weights = logprobs.exp()
    for row, request in zip(weights, requests, strict=True):
        _apply_top_k_top_p(row, request.sampling)
    # SGLang seeds a draw with the position of the token before it, and both engines must draw the same tokens.
    tokens = draw(weights, [request.seed for request in requests], [position - 1 for position in positions])
    for row, token, request in zip(weights, tokens, requests, strict=True) if records_masks else ():
        if request.sampling.top_k:
            request.kept.append((row.nonzero()[:, 0].tolist(), (row[token] / row.sum()).log().item()))
    return zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True)


def _apply_top_k_top_p(probabilities: Tensor, sampling: Sampling) -> None:
    """Zero the tokens that may not be sampled, in place. A temperature of 0 keeps only the likeliest."""
    top_k = 1 if sampling.temperature == 0 else sampling.top_k
    if top_k or sampling.top_p < 1:
        largest, ids = probabilities.topk(min(top_k or len(probabilities), len(probabilities)))
        probabilities.zero_()[ids] = largest * (largest.cumsum(0) - largest <= sampling.top_p)
