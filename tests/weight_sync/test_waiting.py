"""Ranks that wait for a server or for rank 0 neither hit a collective's timeout nor block on a stuck NCCL kernel."""

import os
import threading
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megarl.core.errors import ServerLost
from megarl.launch.rank import join_ranks
from megarl.trainer.collectives import wait_for_rank_zero
from tests.support.commands import megarl, write_live_config
from tests.support.ranks import run_ranks
from tests.support.tiny import read_jsonl

SLOW_SERVER = """
import sys, time

if "megarl.engines.sglang.main" in sys.orig_argv:
    time.sleep(40)
"""


def outlast_the_timeout(store):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    join_ranks(False, rank, 0.1, init_method=f"file://{store}", rank=rank, world_size=2)
    return wait_for_rank_zero(lambda: time.sleep(8) or "downloaded")


def test_rank_0_may_work_for_longer_than_the_timeout(tmp_path):
    assert run_ranks(2, outlast_the_timeout, tmp_path / "store") == ["downloaded"] * 2


@pytest.mark.parametrize("torchrun", [0, pytest.param(2, marks=pytest.mark.full)])
def test_a_server_may_start_more_slowly_than_the_timeout(torchrun, tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny())
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SLOW_SERVER)
    path = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    settings = ["rollout.engine=sglang", "rollout.push=shared_memory", "rollout.servers=1", "parallel.dp=2"]
    settings += ["cluster.timeout_minutes=0.6", "run.steps=2"]
    megarl("train", conf, *settings, torchrun=torchrun, environment={"PYTHONPATH": path})
    assert [line["rollout/logprob_gap"] < 1e-3 for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [True] * 2


def push_to_a_dead_server(blocks_while_connecting):
    """Return what the sender did, in order. The group stands in for NCCL's, whose broadcast would never end."""
    from megarl.models.megatron_model import initialize_groups
    from megarl.weight_sync.broadcast import BroadcastTransport

    initialize_groups(SimpleNamespace(tp=1, pp=1, vpp=1, cp=1, ep=1), timedelta(minutes=1))
    done, has_begun = [], threading.Event()

    def begin(*_):
        done.append("broadcast")
        has_begun.set()
        if blocks_while_connecting:
            threading.Event().wait()
        return SimpleNamespace(is_completed=lambda: False)

    def raise_if_failed():
        if has_begun.wait(0.01):
            raise ServerLost("An SGLang server died.")

    def buckets():
        for _ in range(3):
            done.append("gather")
            yield [], torch.zeros(4)

    engines = SimpleNamespace(receive=lambda *_: SimpleNamespace(raise_if_failed=raise_if_failed))
    with mock.patch("megarl.weight_sync.broadcast.LeadExchange", return_value=buckets()):
        transport = BroadcastTransport(SimpleNamespace(on_gpu=True), engines, policy=None)
    transport._group = SimpleNamespace(broadcast=begin, abort=lambda: done.append("abort"))
    with pytest.raises(ServerLost):
        transport.send(1)
    return done


@pytest.mark.parametrize("blocks_while_connecting", [False, True])
def test_a_broadcast_to_a_dead_server_is_aborted_before_any_further_collective(blocks_while_connecting):
    lead, other = run_ranks(2, push_to_a_dead_server, blocks_while_connecting)
    assert lead == ["gather", "broadcast", "abort", "gather", "gather"] and other == ["gather"] * 3
