"""Giving the weight table's Hugging Face tensors the names and shapes of a family's released files."""

import re
from collections.abc import Iterator

from torch import Tensor

from megarl.checkpoint.hf_files import NamedTensors
from megarl.checkpoint.hf_index import STACKED_EXPERTS, TEXT_MODEL
from megarl.models.architecture import Architecture

_EXPERT = re.compile(r"(?P<module>.*\.experts)\.(?P<expert>\d+)\.(?P<part>\w+)\.weight")


def in_released_form(tensors: NamedTensors, model: Architecture) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors as an export stores them. They must include all or none of a layer's experts."""
    if model.experts and model.files.stacks_experts:
        tensors = _stack_experts(tensors, model.experts.count)
    for name, tensor in tensors:
        yield re.sub(r"^model\.", TEXT_MODEL, name) if model.files.has_vision else name, tensor


def _stack_experts(tensors: NamedTensors, count: int) -> Iterator[tuple[str, Tensor]]:
    """Collect each layer's experts in host memory, and yield a stacked tensor as soon as it is full."""
    stacks: dict[str, Tensor] = {}
    missing: dict[str, int] = {}
    for name, tensor in tensors:
        if not (found := _EXPERT.fullmatch(name)):
            yield name, tensor
            continue
        kind, parts = next(item for item in STACKED_EXPERTS.items() if found["part"] in item[1])
        if (stacked := f"{found['module']}.{kind}") not in stacks:
            stacks[stacked] = tensor.new_empty(count, len(parts), *tensor.shape, device="cpu")
            missing[stacked] = count * len(parts)
        stacks[stacked][int(found["expert"]), parts.index(found["part"])].copy_(tensor)
        missing[stacked] -= 1
        if not missing[stacked]:
            yield stacked, stacks.pop(stacked).flatten(1, 2)
    assert not stacks, "some experts are missing"
