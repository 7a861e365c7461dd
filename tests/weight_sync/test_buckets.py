"""Weights on their way out of the trainer: into buckets, and into host memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.launch.preflight import prepare_job
from megarl.models.block_fp8 import quantized_names
from megarl.models.families import read_architecture
from megarl.models.weight_table import hf_shapes
from megarl.trainer.offload import Offloaded
from megarl.weight_sync.buckets import flat_buckets
from tests.support.equality import replay_config
from tests.support.ranks import run_ranks
from tests.tools.test_rehearsal import EXPERTS


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def test_an_fp8_push_computes_nothing_on_tensors_without_data():
    model = read_architecture(EXPERTS, "")
    shapes = hf_shapes(model)
    tensors = [(name, torch.empty(shape, dtype=torch.bfloat16, device="meta")) for name, shape in shapes.items()]
    with Operators() as seen:
        buckets = list(flat_buckets(iter(tensors), quantized_names(model, None), 2**29))
    assert len(shapes) == 18867 and len(seen.calls) <= 2 * len(shapes) + len(buckets)


def _buckets(config):
    from datetime import timedelta

    from megarl.checkpoint.loading import load_model
    from megarl.models.megatron_model import initialize_groups
    from megarl.trainer.gather import stage_tensors

    job = prepare_job(config, ranks=2)
    initialize_groups(job.layout, timedelta(minutes=3))
    model = load_model(job.model, job.layout, torch.bfloat16, torch.device("cpu"))
    buckets = list(flat_buckets(stage_tensors(model), quantized_names(model.architecture, None), 5000))
    return [(specs, len(flat)) for specs, flat in buckets], {flat.device.type for _, flat in buckets}


def test_a_rank_without_data_cuts_the_same_buckets_as_its_lead(tiny, tmp_path):
    config = replay_config(tmp_path, tiny("qwen3_moe"), {"parallel.tp": 2, "parallel.ep": 2})
    (lead, lead_devices), (other, other_devices) = run_ranks(2, _buckets, config)
    assert len(lead) > 3 and lead == other and (lead_devices, other_devices) == ({"cpu"}, {"meta"})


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
