"""The collectives, bytes and memory of one push of Qwen3-235B-A22B, on several ranks of its recipes for 512 GPUs.

One process plays the ranks in turn on torch's fake process group, with the real `WeightSync` and a real Megatron model
whose tensors have no data. Run this with `-s` to see each rank's figures.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megarl.checkpoint.model_folder import open_architecture
from megarl.models.kernels import Kernels
from megarl.models.weight_table import count_parameters, weight_table
from megarl.planning.push_buffers import buffer_bytes
from megarl.weight_sync.buckets import BucketFormat
from megarl.weight_sync.schedule import broadcast_order
from tests.support.ranks import run_ranks
from tools.benchmarks.weight_sync import COLOCATED, MODEL, SEPARATE, first_release_collectives, recipe_job
from tools.rehearsal.recorder import Recorder

full = pytest.mark.full
MODEL_BYTES = 2 * count_parameters(MODEL)
EXPERT_BYTES = sum(2 * math.prod(weight.shape) for weight in weight_table(MODEL) if weight.expert is not None)
PP = 8
AGREEMENTS = 9  # The small collectives of all ranks by which a push agrees that each phase has ended without an error.


@dataclass
class Traffic:
    """What one rank did in a push."""

    calls: Counter = field(default_factory=Counter)  # By collective.
    received: int = 0  # The bytes that collectives wrote, including what the rank sent to itself.
    sent: int = 0
    to_servers: int = 0
    widest: int = 0  # The most ranks in a collective on weights.
    peak: int = 0  # The most bytes in buffers at once.
    pool_calls: Counter = field(default_factory=Counter)


class FakeRank(TorchDispatchMode):
    """Counts every collective of one rank, and the memory that it allocates."""

    def __init__(self):
        super().__init__()
        self.traffic, self.memory = Traffic(), Recorder()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace != "c10d":
            result = operator(*args, **(kwargs or {}))
            if not operator.is_view and isinstance(result, torch.Tensor):
                self.memory.record_allocation(result.untyped_storage())
            return result
        traffic, tensors = self.traffic, [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        if not tensors[0].is_meta and tensors[0].numel() == 1:
            traffic.calls["agreements"] += 1
        else:
            traffic.calls[operator.__name__.split(".")[0].rstrip("_")] += 1
            traffic.received += tensors[0].nbytes
            traffic.sent += sum(tensor.nbytes for tensor in tensors[1:])
            traffic.widest = max(traffic.widest, group.size())
        return (args[0], FakeWork().boxed()) if len(operator._schema.returns) == 2 else FakeWork().boxed()

    def broadcast_object_list(self, values, src=0):
        if dist.get_rank() != src:  # Rank 0 is never waited for, and has no result.
            values[0] = True if values[0] is False else None
        self.traffic.calls["agreements"] += values[0] is not False  # A heartbeat, which only a slow machine sends.

    def all_gather_object(self, values, value):
        self.traffic.calls["agreements"] += 1
        values[:] = [value] * len(values)

    def broadcast_to_servers(self, group, flat, check):
        self.traffic.calls["to servers"] += 1
        self.traffic.to_servers += flat.nbytes

    def make_handle(self, specs, flat):
        self.traffic.to_servers += flat.nbytes


def push_on(rank, job):
    from megatron.core import parallel_state

    from megarl.engines.pool import EnginePool
    from megarl.models.megatron_model import build_model, initialize_groups
    from megarl.weight_sync import broadcast, shared_memory, sync

    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=job.layout.ranks)
    new_group, fake = dist.new_group, FakeRank()
    with (
        mock.patch.multiple(
            dist,
            new_group=lambda ranks=None, **_: new_group(ranks, backend="fake"),
            broadcast_object_list=fake.broadcast_object_list,
            all_gather_object=fake.all_gather_object,
        ),
        # There are no servers to connect to, give handles to or verify.
        mock.patch.multiple(broadcast, WeightGroupHost=mock.Mock(), broadcast=fake.broadcast_to_servers),
        mock.patch.object(shared_memory, "_make_handle", fake.make_handle),
        mock.patch.object(sync, "verify_push"),
    ):
        initialize_groups(job.layout, timedelta(minutes=1))
        engines = mock.create_autospec(EnginePool, instance=True)
        for method in (engines.begin_update, engines.end_update, engines.release):
            method.return_value = None
        policy = build_model(MODEL, job.layout, torch.bfloat16, torch.device("meta"), False, Kernels())
        weight_sync = sync.WeightSync(job, engines)
        with mock.patch.object(weight_sync, "_push"):
            weight_sync.attach(policy, mock.Mock())
        engines.reset_mock()
        fake.traffic = Traffic()
        # A push may not work anything out from the weight table again.
        with fake, fake.memory.phase("push"), mock.patch("megarl.models.stage_weights.weight_table", None):
            weight_sync.push(version=1)
    fake.traffic.peak = fake.memory.phases[0].peak_bytes
    fake.traffic.pool_calls = Counter(name for name, *_ in engines.method_calls)
    return fake.traffic


def push_on_ranks(job, ranks):
    return [push_on(rank, job) for rank in ranks]


def push(job, ranks):
    """Return each rank's traffic, after checking what holds for every push."""
    (traffic,) = run_ranks(1, push_on_ranks, job, ranks)
    planned = buffer_bytes(job.config, MODEL, job.layout, 2, job.placement.is_shared)
    print("", *traffic, f"planned: {planned}", sep="\n")
    assert max(rank.peak for rank in traffic) <= planned <= 1.5 * max(rank.peak for rank in traffic)
    assert all(rank.calls["agreements"] <= AGREEMENTS and rank.widest <= 16 for rank in traffic)
    return traffic


def test_the_model_is_the_published_one(sample_data):
    assert open_architecture(str(sample_data / "more-models/Qwen3-235B-A22B"), "") == MODEL


def test_on_shared_devices_a_rank_receives_only_its_servers_share_in_few_collectives():
    job, needed = recipe_job(COLOCATED), MODEL_BYTES - EXPERT_BYTES + EXPERT_BYTES // 16
    assert job.layout.ranks == 512
    for rank in push(job, [0, 511]):
        assert rank.to_servers == needed < MODEL_BYTES / 10
        assert rank.received < 1.2 * needed and rank.sent < 1.2 * needed
        assert rank.calls.keys() <= {"alltoall_base", "broadcast", "agreements"} and rank.calls.total() <= 210
        assert 20 * rank.calls.total() <= first_release_collectives(job)[1]
        assert rank.pool_calls["load_handle"] <= 117 and rank.pool_calls.total() <= rank.pool_calls["load_handle"] + 2


@full
@pytest.mark.parametrize(
    "settings",
    [
        "rollout.ep=1",
        "rollout.ep=4 rollout.bucket_mb=1024",
        "fp8.rollout=true",
        "parallel.ep=16 rollout.bucket_mb=128",
    ],
)
def test_on_shared_devices_memory_follows_the_plan_with_any_servers(settings):
    job = recipe_job(COLOCATED, *settings.split())
    needed = MODEL_BYTES - EXPERT_BYTES + EXPERT_BYTES // job.placement.server_ep
    for rank in push(job, [0, 449]):
        assert needed / 2 < rank.to_servers < 0.55 * needed if job.config.fp8.rollout else rank.to_servers == needed
        assert rank.calls.total() <= 20 + 2.5 * needed / (job.config.rollout.bucket_mb * 2**20)


@pytest.mark.parametrize("settings", ["", pytest.param("fp8.rollout=true", marks=full)])
def test_on_separate_devices_the_leads_send_the_model_once_and_replicas_move_nothing(settings):
    job = recipe_job(SEPARATE, *settings.split())
    lead, tp_peer, expert_peer, replica = push(job, [0, 1, 7, 8])
    order = broadcast_order(MODEL, job.layout, BucketFormat.of(job.config, MODEL, "bfloat16"))
    assert [stage for stage, _ in order[: 2 * PP]] == [*range(PP)] * 2
    assert Counter(weight for _, bucket in order for weight in bucket.weights) == Counter(weight_table(MODEL))
    own = [bucket.nbytes for stage, bucket in order if stage == 0]
    assert (lead.calls["to servers"], lead.to_servers) == (len(own), sum(own)) and len(own) <= 60
    assert lead.pool_calls == {"begin_update": 1, "receive": 1, "end_update": 1}
    assert lead.calls.keys() == {"alltoall_base", "agreements", "to servers"} and lead.received < MODEL_BYTES / PP
    assert expert_peer.calls["alltoall_base"] < tp_peer.calls["alltoall_base"] == lead.calls["alltoall_base"] <= 32
    assert all(peer.sent < 1.2 * MODEL_BYTES / PP / 8 and not peer.received for peer in (tp_peer, expert_peer))
    assert replica.calls.keys() == {"agreements"} and not replica.pool_calls
