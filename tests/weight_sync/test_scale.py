"""The collectives and bytes of one weight push on each of several ranks of a 512-rank job.

One process plays the ranks in turn on torch's fake process group, with the real `WeightSync` and a real Megatron model.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megarl.launch.preflight import prepare_job
from megarl.planning.layout import plan_layout
from megarl.planning.placement import DeviceSlot, Placement
from tests.support import oracle
from tests.support.equality import replay_config
from tests.support.ranks import run_ranks

RANKS, TP, PP, EP = 512, 2, 2, 4
LEADS = [0, 256]  # The first rank of each pipeline stage.
TP_PEER, REPLICA = 1, 511  # One holds shards that the first lead gathers, and the other only copies.
# Of the tiny model's 2 layers in a stage, each has 2 attention matrices split by TP, and 2 matrices for its one local
# expert. The first stage adds the embedding, and the last the output layer.
GATHERS_PER_STAGE = 2 * (2 + 2) + 1
# The collectives on Python objects that a push may make once, to agree that each phase has ended without an error.
AGREEMENTS = 10


@dataclass
class Traffic:
    """What one rank did in a push. `calls` and `bytes` are by collective, and `bytes` counts inputs and outputs."""

    calls: Counter = field(default_factory=Counter)
    bytes: Counter = field(default_factory=Counter)

    def add(self, name, tensors=()):
        self.calls[name] += 1
        self.bytes[name] += sum(tensor.nbytes for tensor in tensors)


class FakeRank(TorchDispatchMode):
    """Counts every collective of one rank. For those on objects, it also supplies what the other ranks would send."""

    def __init__(self, rank, sent):
        super().__init__()
        self.rank, self.traffic = rank, Traffic()
        self._incoming = {source: iter(values) for source, values in sent.items()}
        self._outgoing = sent[rank] = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            name = operator.__name__.split(".")[0].rstrip("_")
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.traffic.add(name, [] if name == "barrier" else tensors)
        return operator(*args, **(kwargs or {}))

    def broadcast_object_list(self, values, src=0):
        if src == self.rank:
            if values[0] is False:  # A heartbeat, which only a slow machine sends.
                return
            self._outgoing.append(values[0])
        elif src in self._incoming:
            values[0] = next(self._incoming[src])
        else:  # That rank has not been played yet. It has no buckets, and is never waited for.
            values[0] = True if values[0] is False else None
        self.traffic.add("objects")

    def all_gather_object(self, values, value):
        self.traffic.add("objects")
        values[:] = [rank in LEADS for rank in range(RANKS)] if isinstance(value, bool) else [value] * RANKS

    def broadcast_to_servers(self, group, tensor, check):
        self.traffic.add("to servers", [tensor])


def push_on(rank, job, sent):
    from megatron.core import parallel_state

    from megarl.checkpoint.loading import load_model
    from megarl.engines.pool import EnginePool
    from megarl.models.megatron_model import initialize_groups
    from megarl.weight_sync import broadcast, shared_memory, sync

    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    new_group, fake, device = dist.new_group, FakeRank(rank, sent), torch.device("cpu")
    with (
        mock.patch.multiple(
            dist,
            new_group=lambda ranks=None, **_: new_group(ranks, backend="fake"),
            broadcast_object_list=fake.broadcast_object_list,
            all_gather_object=fake.all_gather_object,
        ),
        # There are no servers to connect to, give handles to or verify.
        mock.patch.multiple(broadcast, WeightGroupHost=mock.Mock(), broadcast=fake.broadcast_to_servers),
        mock.patch.object(shared_memory, "_make_handle", return_value="handle"),
        mock.patch.object(sync, "verify_push"),
    ):
        initialize_groups(job.layout, timedelta(minutes=1))
        engines = mock.create_autospec(EnginePool, instance=True)
        for method in (engines.begin_update, engines.load_handles, engines.end_update, engines.release):
            method.return_value = None
        weight_sync = sync.WeightSync(job, engines)
        weight_sync.attach(load_model(job.model, job.layout, torch.float32, device), mock.Mock(), device)
        fake.traffic = Traffic()
        with fake:
            weight_sync.push(version=1)
    return fake.traffic


def push_on_each_rank(config, is_shared):
    job = prepare_job(config)
    layout = plan_layout(replace(config.parallel, tp=TP, pp=PP, ep=EP), job.model.architecture, RANKS, on_gpu=False)
    slots = tuple(DeviceSlot(0, rank) for rank in range(RANKS))
    job, sent = replace(job, layout=layout, placement=Placement(slots, slots[::2], 2, is_shared)), {}
    # The later stage's lead goes first, to record the buckets that it announces to the others.
    push_on(LEADS[1], job, sent)
    return {rank: push_on(rank, job, sent) for rank in [*LEADS, TP_PEER, REPLICA]}


@pytest.fixture
def push(tiny, tmp_path):
    def run(is_shared):
        config = replay_config(tmp_path, tiny("qwen3_moe"), {"rollout.bucket_mb": 0.03})
        (traffic,) = run_ranks(1, push_on_each_rank, config, is_shared)
        model_bytes = sum(tensor.nbytes for tensor in oracle.read_tensors(tiny("qwen3_moe")).values())
        return SimpleNamespace(traffic=traffic, model_bytes=model_bytes)

    return run


def test_on_separate_devices_the_leads_send_the_model_once_and_replicas_move_nothing(push):
    result = push(is_shared=False)
    traffic = result.traffic
    assert sum(traffic[lead].bytes["to servers"] for lead in LEADS) == result.model_bytes
    for rank, lead in [(0, 0), (TP_PEER, 0), (256, 256), (REPLICA, 256)]:
        calls, buckets = traffic[rank].calls, traffic[lead].calls["to servers"]
        assert calls.keys() <= {"gather", "barrier", "objects", "to servers"}
        assert calls["gather"] == (0 if rank == REPLICA else GATHERS_PER_STAGE)
        assert calls["barrier"] == buckets > 3 and calls["objects"] <= AGREEMENTS
    stage_bytes = traffic[0].bytes["to servers"]
    assert traffic[TP_PEER].bytes.total() < stage_bytes / TP and traffic[0].bytes["gather"] < 1.5 * stage_bytes
    assert traffic[REPLICA].bytes.total() == 0


def test_on_shared_devices_every_rank_receives_the_model_once(push):
    result = push(is_shared=True)
    buckets = result.traffic[0].calls["broadcast"]
    for rank, traffic in result.traffic.items():
        assert traffic.calls.keys() <= {"gather", "broadcast", "objects"}
        assert traffic.calls["gather"] == (0 if rank == REPLICA else GATHERS_PER_STAGE)
        assert traffic.calls["broadcast"] == buckets > 6 and traffic.bytes["broadcast"] == result.model_bytes
        # A bucket takes its header, the handles, and three collectives to wait for rank 0's call to the servers.
        assert traffic.calls["objects"] <= 5 * buckets + AGREEMENTS
