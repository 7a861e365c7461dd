"""The collectives and bytes of one update on the first and the last rank of a 512-rank job.

One process plays the ranks in turn on torch's fake process group, with the real trainer and a real Megatron model.
The model is tiny, so that an update can have many micro-batches. tests/tools/test_rehearsal.py has Qwen3-235B-A22B.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Registers the backend.
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megarl.core.records import Rollout, Row
from megarl.core.system.stop import StopRequest
from megarl.launch.preflight import prepare_job
from megarl.planning.layout import plan_layout
from megarl.rollout.group_metadata import build_index, describe_group
from tests.support.equality import replay_config
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.xdist_group("update-at-scale")

RANKS, TP, PP, CP, EP, DP = 512, 2, 2, 2, 8, 64
HIDDEN, LAYERS_PER_STAGE, SAMPLES, ROW_TOKENS, BATCH_ROWS = 32, 2, 8, 16, 4
FEW, MANY = 8, 40  # Micro-batches on each rank, which make mini-batches of 2,048 and 10,240 rows.
SETTINGS = {
    "train.max_tokens": BATCH_ROWS * ROW_TOKENS // CP,
    "train.share_prefixes": False,
    "algorithm.kl_coef": 0.1,  # The update fetches the reference policy's log-probs from other ranks.
}


@dataclass
class Traffic:
    """One rank's collectives and their bytes, inputs and outputs together, by the ranks of their group."""

    calls: Counter = field(default_factory=Counter)
    bytes: Counter = field(default_factory=Counter)


class Counting(TorchDispatchMode):
    """Counts every collective and pipeline message, and fills what no other rank is there to send."""

    def __init__(self):
        super().__init__()
        self.traffic = Traffic()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            ranks = tuple(dist.get_process_group_ranks(group))
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.traffic.calls[ranks] += 1
            self.traffic.bytes[ranks] += sum(tensor.nbytes for tensor in tensors)
            if operator.__name__.startswith(("recv", "alltoall")):
                tensors[0].detach().fill_(-1)
                return FakeWork().boxed()
        return operator(*args, **(kwargs or {}))


def rollout_of(count):
    rows = [Row(np.full(ROW_TOKENS // 2, 1), np.full(ROW_TOKENS // 2 + 1, 2 + n)) for n in range(SAMPLES)]
    index = build_index([describe_group(rows, range(SAMPLES), range(SAMPLES))] * (count // SAMPLES))
    return Rollout(index, lambda numbers: [rows[number % SAMPLES] for number in numbers], has_logprobs=False)


def first_update(trainer, config, microbatches, heartbeat):
    """Return the traffic of a rollout's forward passes, of its first update and of its metrics."""
    from megarl.trainer import model_runner

    config.train.minibatch_rows = microbatches * BATCH_ROWS * DP
    with Counting() as forward:
        annotated = trainer.annotate(rollout_of(config.train.minibatch_rows + FEW * BATCH_ROWS * DP), 1, 1)
    heartbeat.reset_mock()
    schedule = mock.Mock(wraps=model_runner.get_forward_backward_func())
    with Counting() as update, mock.patch.object(model_runner, "get_forward_backward_func", lambda: schedule):
        trainer.update(annotated, annotated.minibatches[0])
    with Counting() as metrics:
        assert trainer.metrics(annotated)["train/skipped"] == 0
    return SimpleNamespace(
        forward=forward.traffic,
        update=update.traffic,
        metrics=metrics.traffic,
        schedules=[call.kwargs["num_microbatches"] for call in schedule.call_args_list],
        heartbeats=heartbeat.call_count,
    )


def play(rank, job):
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    from megarl.models.megatron_model import initialize_groups
    from megarl.trainer.stop_poller import StopPoller, lockstep_sets
    from megarl.trainer.trainer import Trainer

    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=RANKS)
    new_group, exchange_shapes, heartbeat = dist.new_group, P2PCommunicator._communicate_shapes, mock.Mock()

    def same_shapes(*arguments):
        exchange_shapes(*arguments)
        return [[BATCH_ROWS * ROW_TOKENS // (TP * CP), 1, HIDDEN]] * 2

    with (
        mock.patch.object(dist, "new_group", lambda ranks=None, **_: new_group(ranks, backend="fake")),
        mock.patch.object(P2PCommunicator, "_communicate_shapes", same_shapes),
    ):
        initialize_groups(job.layout, timedelta(minutes=1))
        with mock.patch.object(dist, "broadcast_object_list"):  # Rank 0 is not there to name the launch.
            trainer = Trainer(job, torch.device("cpu"), StopPoller(StopRequest(), heartbeat))
        few, many = (first_update(trainer, job.config, count, heartbeat) for count in (FEW, MANY))
    model = trainer.policy.model
    weight_bytes = sum(parameter.nbytes for _, parameter in model.parameters())
    return SimpleNamespace(rank=rank, few=few, many=many, weight_bytes=weight_bytes, sets=lockstep_sets(model))


def play_each_rank(config):
    job = prepare_job(config)
    parallel = replace(config.parallel, tp=TP, pp=PP, cp=CP, ep=EP)
    job = replace(job, layout=plan_layout(parallel, job.model.architecture, RANKS, on_gpu=False))
    return [play(rank, job) for rank in (0, RANKS - 1)]


@pytest.fixture(scope="module")
def ranks(tiny, tmp_path_factory):
    config = replay_config(tmp_path_factory.mktemp("scale"), tiny("qwen3_moe", num_experts=EP), SETTINGS)
    return run_ranks(1, play_each_rank, config)[0]


def test_the_collectives_of_all_ranks_are_few_and_small_whatever_the_number_of_microbatches(ranks):
    world = tuple(range(RANKS))
    for rank in ranks:
        for phase, most_calls in (("forward", 6), ("update", 6), ("metrics", 5)):
            few, many = getattr(rank.few, phase), getattr(rank.many, phase)
            assert few.calls[world] == many.calls[world] <= most_calls
            assert few.bytes[world] == many.bytes[world] < 1000


def test_a_microbatch_communicates_only_with_the_ranks_that_would_skip_it_too(ranks):
    for rank in ranks:
        growing = rank.many.update.calls - rank.few.update.calls
        assert {rank.sets[member] for group in growing for member in group} == {rank.sets[rank.rank]}
        assert Counter(rank.sets) == dict.fromkeys(range(RANKS // (PP * EP)), PP * EP)


def test_a_microbatch_moves_a_bounded_multiple_of_its_activations(ranks):
    activation_bytes = 4 * BATCH_ROWS * ROW_TOKENS // CP * HIDDEN
    for rank in ranks:
        many = rank.many.update
        groups = many.calls - rank.few.update.calls
        assert sum(many.calls[group] for group in groups) <= MANY * LAYERS_PER_STAGE * 20
        assert sum(many.bytes[group] for group in groups) <= MANY * LAYERS_PER_STAGE * 30 * activation_bytes


def test_the_rest_of_an_update_moves_little_more_than_the_gradients_and_the_weights(ranks):
    """These small buffers are padded, to be sharded over 128 ranks."""
    for rank in ranks:
        few, many = rank.few.update, rank.many.update
        groups = [group for group in many.calls if many.calls[group] == few.calls[group]]
        assert sum(many.calls[group] for group in groups) <= 11
        assert 2 * rank.weight_bytes < sum(many.bytes[group] for group in groups) < 2.5 * rank.weight_bytes


def test_an_update_is_one_schedule_with_a_heartbeat_for_each_microbatch(ranks):
    for rank in ranks:
        assert (rank.many.schedules, rank.many.heartbeats) == ([MANY], MANY)
