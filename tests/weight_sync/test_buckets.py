"""Weights on their way out of the trainer: into buckets, and into host memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.models.families import read_architecture
from megarl.models.weight_table import hf_shapes, weight_table
from megarl.trainer.offload import Offloaded
from megarl.weight_sync.buckets import BucketFormat
from tests.tools.test_rehearsal import EXPERTS


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def test_buckets_are_full_and_only_a_single_weight_exceeds_the_limit():
    model, limit = read_architecture(EXPERTS, ""), 2**27
    buckets = BucketFormat(limit, "bfloat16", frozenset()).cut(weight_table(model))
    assert [(spec.name, spec.shape) for bucket in buckets for spec in bucket.specs] == list(hf_shapes(model).items())
    large = [[spec.name for spec in bucket.specs] for bucket in buckets if bucket.nbytes > limit]
    assert large == [["model.embed_tokens.weight"], ["lm_head.weight"]]
    assert all(bucket.nbytes > 0.8 * limit for bucket in buckets[:-2])


def test_offloading_asks_only_for_powers_of_two_and_restores_every_view():
    """torch's pinned allocator would round any other size up."""
    buffer, other, scratch = torch.randn(1001), torch.randn(7, 33).bfloat16(), torch.ones(5)
    tensors = [buffer[10:20], other, buffer[500:].view(3, -1)]
    expected = [tensor.clone() for tensor in (buffer, *tensors)]
    with Operators() as seen:
        offloaded = Offloaded(tensors, [scratch])
    sizes = [args[0][0] for operator, args in seen.calls if operator is torch.ops.aten.empty.memory_format]
    assert sum(sizes) == 4 * 1001 + 2 * 7 * 33 and all(size.bit_count() == 1 for size in sizes)
    assert not any(tensor.untyped_storage().nbytes() for tensor in (*tensors, scratch))
    with offloaded.on_device(changes=False):
        buffer += 1
    offloaded.reload()
    assert all(map(torch.equal, (buffer, *tensors), expected)) and not scratch.any()
