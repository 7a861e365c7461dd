"""A stop request that reaches one rank in the middle of a step's updates."""

import signal
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from megarl.core.errors import Preempted
from megarl.core.system.stop import StopRequest
from tests.support.commands import Command
from tests.support.equality import SETTINGS, assert_matches_oracle
from tests.support.ranks import run_ranks
from tests.support.tiny import write_rollouts
from tests.trainer.test_checkpoints import COSINE, RATES, STEPS, run
from tests.trainer.test_equality import parallel

WHOLE_STEPS = {"train.minibatch_rows": "null"}
LONG_PASSES = {"train.max_tokens": 1, "train.share_prefixes": False, "parallel.overlap": True}


def stop_during(update, finish_seconds, stop):
    """Ask rank 1 alone to stop as this update starts, counted from 1."""
    from megarl.loop import interruptions
    from megarl.trainer.learner import Learner

    original, calls, interruptions._FINISH_SECONDS = Learner.update, iter(range(1, 999)), finish_seconds

    def updating(*arguments):
        stop.is_set |= next(calls) == update and torch.distributed.get_rank() == 1
        return original(*arguments)

    Learner.update = updating


@pytest.mark.parametrize(
    ("update", "finish_seconds", "rollback", "saved"),
    [
        (4, 0, False, ["step-000001"]),
        (5, 999, False, ["step-000002"]),
        (5, 0, False, []),
        (5, 0, "auto", ["step-000001"]),
    ],
)
def test_a_stop_during_an_update_never_saves_half_a_step(update, finish_seconds, rollback, saved, tiny, tmp_path):
    """A step has three updates. In its first, the step before is still intact."""
    with pytest.raises(Preempted):
        run(tmp_path, tiny(), {"checkpoint.rollback": rollback}, 2, partial(stop_during, update, finish_seconds))
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == saved
    assert_matches_oracle(run(tmp_path, tiny())[0], STEPS, RATES)


def stop_in_step_2(requester, forward_steps, log, stop):
    """Ask one rank alone to stop, after this many forward steps, and log the rank of every forward step.

    The last rank stays in its first micro-batch until the ranks have agreed, as if that took long.
    """
    from megarl.trainer import stop_poller
    from megarl.trainer.batching import loader
    from megarl.trainer.trainer import Trainer

    rank, is_last = torch.distributed.get_rank(), torch.distributed.get_rank() + 1 == torch.distributed.get_world_size()
    annotate, decide, upload = Trainer.annotate, stop_poller._PassAgreement.decide, loader.upload
    has_agreed, calls = threading.Event(), iter(range(1, 999))

    def annotating(trainer, rollout, step, total_steps):
        if step == 2:
            loader.upload, stop_poller._PassAgreement.decide = uploading, deciding
        return annotate(trainer, rollout, step, total_steps)

    def uploading(*arguments):
        with log.open("a") as file:
            file.write(f"{rank}\n")
        stop.is_set |= next(calls) == forward_steps and rank == requester
        assert not is_last or has_agreed.wait(60), "the other ranks waited for this one"
        return upload(*arguments)

    def deciding(*arguments, **keywords):
        decide(*arguments, **keywords)
        has_agreed.set()

    Trainer.annotate = annotating


def stop_long_pass(folder, model, ranks, settings, requester, forward_steps):
    """Check that the step before the stop is saved and intact, and return each rank's forward steps in step 2.

    Each of a step's 17 trained rows is a micro-batch.
    """
    whole_steps = WHOLE_STEPS | {k: v for k, v in settings.items() if "parallel" not in k}
    inject = partial(stop_in_step_2, requester, forward_steps, folder / "forward-steps")
    with pytest.raises(Preempted):
        run(folder, model, whole_steps | LONG_PASSES | settings, ranks, inject)
    assert [path.name for path in folder.glob("run/checkpoints/*")] == ["step-000001"]
    assert_matches_oracle(run(folder, model, whole_steps)[0], STEPS, RATES)
    counts = Counter(map(int, (folder / "forward-steps").read_text().split()))
    return [counts[rank] for rank in range(ranks)]


def test_a_replica_does_not_wait_for_a_slow_one_and_its_stop_cuts_that_one_short(tiny, tmp_path):
    """Rank 0 runs all nine of its micro-batches while rank 1 is in its first. Rank 1 then runs only its last."""
    fast, slow = stop_long_pass(tmp_path, tiny(), 2, {}, requester=0, forward_steps=9)
    assert fast == 9 and slow <= 2


FORWARD_PASS = {"algorithm.kl_coef": 0.3}  # The step's first pass is the reference policy's.


@pytest.mark.parametrize(
    ("family", "ranks", "sizes", "settings"),
    [
        ("qwen3_moe", 4, {"pp": 2, "vpp": 2, "ep": 2}, {}),
        pytest.param("llama", 1, {}, {}, marks=pytest.mark.full),
        pytest.param("llama", 4, {"pp": 4}, {}, marks=pytest.mark.full),
        pytest.param("qwen3", 4, {"tp": 2, "cp": 2}, {"train.recompute": "full"}, marks=pytest.mark.full),
        pytest.param("qwen3", 4, {"pp": 2, "cp": 2}, FORWARD_PASS, marks=pytest.mark.full),
        pytest.param("qwen2", 2, {"pp": 2, "vpp": 2}, FORWARD_PASS, marks=pytest.mark.full),
    ],
)
def test_a_stop_ends_a_long_pass_after_the_microbatches_in_flight(family, ranks, sizes, settings, tiny, tmp_path):
    counts = stop_long_pass(tmp_path, tiny(family), ranks, parallel(sizes) | settings, ranks - 1, forward_steps=1)
    assert len(set(counts)) == 1 and counts[0] <= (sizes.get("pp", 1) + 1) * sizes.get("vpp", 1)


# Logs each micro-batch of step 2, and stays in the first until this rank's poller has ended, as it does after a stop.
WAITING_OBJECTIVE = """
import threading, time
import torch
from megarl.algorithms.objectives.clipped import Clipped

class Waiting(Clipped):
    updates = 0

    def kept_lengths(self, lengths):
        self.updates += 1
        return lengths

    def token_loss(self, inputs):
        if self.updates == 2:
            with open(f"{__file__}.{torch.distributed.get_rank()}", "a") as log:
                log.write("x")
            while any(thread.name == "stop-poller" for thread in threading.enumerate()):
                time.sleep(0.05)
        return super().token_loss(inputs)
"""


@pytest.mark.full
@pytest.mark.parametrize("torchrun", [0, 2])
def test_a_signal_to_the_launcher_cuts_every_ranks_update_short(torchrun, tiny, tmp_path):
    """Ray tells only rank 0, through a store that is a file. Under torchrun the store is the agent's server."""
    (tmp_path / "objective.py").write_text(WAITING_OBJECTIVE)
    (tmp_path / "empty.yaml").touch()
    settings = {
        "model.path": tiny(),
        "rollout.replay": write_rollouts(tmp_path / "saved", STEPS),
        "run.dir": tmp_path / "run",
        "cluster.gpus_per_node": 0,
        "parallel.dp": 2,
        "algorithm.objective": f"{tmp_path}/objective.py:Waiting",
    }
    overrides = [f"{key}={value}" for key, value in (SETTINGS | COSINE | WHOLE_STEPS | LONG_PASSES | settings).items()]
    logs = [tmp_path / f"objective.py.{rank}" for rank in range(2)]
    with Command("train", tmp_path / "empty.yaml", *overrides, torchrun=torchrun) as command:
        command.wait_until(lambda: all(log.exists() for log in logs))
        command.process.send_signal(signal.SIGTERM)
        assert "The same command resumes" in command.finish(None if torchrun else 75)
    assert [log.read_text() for log in logs] == ["xx", "xx"], "the first and the last of nine micro-batches"
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-000001"]
    assert_matches_oracle(run(tmp_path, tiny(), WHOLE_STEPS)[0], STEPS, RATES)


def poll_faulty_stores():
    from megarl.trainer.stop_poller import StopPoller

    poller, is_asked = StopPoller(StopRequest(), heartbeat=lambda: None), threading.Event()
    layout = SimpleNamespace(ranks=1, tp=1, pp=1, cp=1, ep=1)
    model = SimpleNamespace(layout=layout, kernels=SimpleNamespace(fp8_recipe=None))

    poller._store = mock.Mock(**{"check.side_effect": RuntimeError("the store is gone")})
    with pytest.raises(RuntimeError, match="the store is gone"), poller.polling(model) as should_run:
        while should_run(0):
            pass

    poller._store = mock.Mock(check=lambda _: is_asked.set() or threading.Event().wait())
    with pytest.raises(TimeoutError), poller.polling(model):
        is_asked.wait()
        raise TimeoutError  # As a collective does, when the store's host has frozen.


def test_a_store_that_is_gone_ends_the_pass_and_one_that_is_frozen_holds_no_error_back():
    run_ranks(1, poll_faulty_stores)
