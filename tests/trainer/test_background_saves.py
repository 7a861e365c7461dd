"""Checkpoints that are written while training goes on. Tests hold a write, to fix the order of events."""

import os
import re
import signal
import threading
import time
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from megarl.core.errors import Preempted, RunError
from megarl.launch.preflight import prepare_job
from megarl.planning.memory import host_bytes
from megarl.trainer.collectives import run_on_all_ranks
from tests.support.tiny import read_jsonl
from tests.trainer.test_checkpoints import OFFLOAD, contents, names, run

full = pytest.mark.full
EVERY_STEP, EVERY_OTHER = {"run.save_every": 1, "checkpoint.keep": 9}, {"run.save_every": 2, "checkpoint.keep": 1}


def is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition was never met"
        time.sleep(0.01)


def hold_write(step, error=None):
    """Hold the last rank's write of `step` halfway through its file, until the returned event is set."""
    from megarl.trainer.checkpointing import saving

    write, released, errors = saving.write_shard, threading.Event(), [error] if error else []

    def held_read(read):
        assert released.wait(60), "training did not go on during the write"
        if errors:
            raise errors.pop()
        return read()

    def held_write(folder, shapes, rank, slices):
        if is_last_rank() and f"step-{step:06d}" in folder.name:
            held = slices[middle := len(slices) // 2]
            slices[middle] = saving.PendingSlice(held.slice, held.dtype, partial(held_read, held.read))
        return write(folder, shapes, rank, slices)

    saving.write_shard = held_write
    return released


def during_rollout(step, action):
    """Call `action` on every rank while it waits for the rollout of `step`."""
    from megarl.loop.lost_servers import RestartingSource

    rollout = RestartingSource.next

    def waiting(source, asked):
        if asked == step:
            action()
        return rollout(source, asked)

    RestartingSource.next = waiting


def when_waited_for(released):
    """Let a held write go on only once its rank waits for it."""
    from megarl.trainer.checkpointing.manager import CheckpointManager

    def releasing(wait):
        return lambda manager: (manager._write and released.set()) or wait(manager)

    for name in ("finish_write", "join_thread"):
        setattr(CheckpointManager, name, releasing(getattr(CheckpointManager, name)))


def shards(checkpoint):
    return {name: data for name, data in contents(checkpoint).items() if name.suffix == ".distcp"}


@pytest.fixture(scope="module")
def waited(tiny, tmp_path_factory):
    """A run that waits for each of its checkpoints."""
    folder = tmp_path_factory.mktemp("waited")
    run(folder, tiny(), EVERY_STEP | {"checkpoint.background": False}, 2)
    return folder / "run"


def publish_during_a_rollout(checkpoints, expected, stop):
    released = hold_write(2)

    def wait_for_the_checkpoint():
        wait_until(lambda: names(checkpoints) == [".step-000002.partial", "step-000001"])
        dist.barrier()
        released.set()
        wait_until(lambda: names(checkpoints) == ["step-000002"])  # No rank is in a collective.
        assert shards(checkpoints / "step-000002") == shards(expected)

    during_rollout(4, wait_for_the_checkpoint)


def test_a_checkpoint_holds_its_own_step_and_replaces_the_last_one_during_a_later_rollout(waited, tiny, tmp_path):
    run(tmp_path, tiny(), {"run.steps": 1}, 2)
    inject = partial(publish_during_a_rollout, tmp_path / "run/checkpoints", waited / "checkpoints/step-000002")
    _, notices = run(tmp_path, tiny(), EVERY_OTHER, 2, inject)
    assert re.findall(r"saved \S+(step-\d+)", notices) == ["step-000002", "step-000004"]


def kill_during_a_write(checkpoints, stop):
    hold_write(2)

    def kill():
        wait_until((checkpoints / ".step-000002.partial/__1_0.distcp").exists)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    during_rollout(4, kill)


def test_a_run_that_is_killed_during_a_write_ends_bit_identical(waited, tiny, tmp_path):
    run(tmp_path, tiny(), {"run.steps": 1}, 2)
    with pytest.raises(AssertionError):  # The ranks have died.
        run(tmp_path, tiny(), EVERY_OTHER, 2, partial(kill_during_a_write, tmp_path / "run/checkpoints"))
    assert names(tmp_path / "run/checkpoints") == [".step-000002.partial", "step-000001"]
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 3
    assert re.search(r"resuming from \S+step-000001", run(tmp_path, tiny(), EVERY_OTHER, 2)[1])
    assert contents(tmp_path / "run/hf") == contents(waited / "hf")
    assert names(tmp_path / "run/checkpoints") == ["step-000004"]
    assert shards(tmp_path / "run/checkpoints/step-000004") == shards(waited / "checkpoints/step-000004")


def fail_a_write(checkpoints, stop):
    released = hold_write(2, OSError("No space left on device"))

    def wait_for_the_failure():
        wait_until((checkpoints / ".step-000002.partial").exists)
        dist.barrier()
        released.set()
        wait_until(lambda: all(thread.name != "checkpoint" for thread in threading.enumerate()))
        assert names(checkpoints) == ["step-000001"]

    during_rollout(3, wait_for_the_failure)


def test_a_write_that_fails_on_one_rank_ends_all_ranks_and_loses_no_checkpoint(waited, tiny, tmp_path):
    checkpoints = tmp_path / "run/checkpoints"
    run(tmp_path, tiny(), {"run.steps": 1}, 2)
    with pytest.raises(RunError, match="step-000002: the disk or the quota is full"):
        run(tmp_path, tiny(), EVERY_OTHER, 2, partial(fail_a_write, checkpoints))
    assert names(checkpoints) == ["step-000003"], "the step that was finished meanwhile"
    assert shards(checkpoints / "step-000003") == shards(waited / "checkpoints/step-000003")


def stop_during_a_write(error, stop):
    when_waited_for(hold_write(2, error))
    during_rollout(3, lambda: stop.set() or run_on_all_ranks(stop.check))


@pytest.mark.parametrize("error", [None, OSError("Input/output error")], ids=["it succeeds", "it is tried again"])
def test_a_stop_waits_for_the_write(error, waited, tiny, tmp_path):
    with pytest.raises(Preempted):
        run(tmp_path, tiny(), EVERY_OTHER, 2, partial(stop_during_a_write, error))
    assert names(tmp_path / "run/checkpoints") == ["step-000002"]
    assert shards(tmp_path / "run/checkpoints/step-000002") == shards(waited / "checkpoints/step-000002")


def crash_during_a_write(stop):
    when_waited_for(hold_write(2))
    during_rollout(3, lambda: is_last_rank() and {}["a bug"])


def test_an_error_on_one_rank_waits_for_the_write(tiny, tmp_path):
    with pytest.raises(AssertionError, match="a bug"):
        run(tmp_path, tiny(), EVERY_OTHER, 2, crash_during_a_write)
    assert names(tmp_path / "run/checkpoints") == ["step-000002"]


def end_during_a_write(stop):
    when_waited_for(hold_write(3))


def test_the_end_of_the_run_waits_for_the_write(tiny, tmp_path):
    run(tmp_path, tiny(), {"run.save_every": 3, "checkpoint.final": False}, 1, end_during_a_write)
    assert names(tmp_path / "run/checkpoints") == ["step-000003"]


def hang_on_rank_zero(stop):
    from megarl.trainer.checkpointing import saving

    saving.timedelta = lambda minutes: timedelta(seconds=3)  # The timeout of the writers' own group.
    if dist.get_rank() == 0:
        saving.write_shard = lambda *_: threading.Event().wait()


@pytest.mark.parametrize("background", [True, pytest.param(False, marks=full)])
def test_a_write_that_hangs_on_rank_zero_ends_the_run(background, tiny, tmp_path):
    with pytest.raises(AssertionError, match="Timed out"):
        run(tmp_path, tiny(), EVERY_STEP | {"checkpoint.background": background}, 2, hang_on_rank_zero)


def write_for_an_hour(stop):
    """Stop the manager's clock, except that it jumps by an hour before the first step and in every write."""
    from megarl.trainer.checkpointing import manager, saving

    now, write = [0], saving.write_shard
    manager.time = SimpleNamespace(monotonic=lambda: now[0])

    def wait_an_hour():
        now[0] += 3600

    saving.write_shard = lambda *arguments: wait_an_hour() or write(*arguments)
    during_rollout(1, wait_an_hour)


@pytest.mark.parametrize("background", [pytest.param(True, marks=full), False])
def test_save_minutes_count_from_the_end_of_the_last_write(background, tiny, tmp_path):
    settings = {"run.save_minutes": 10, "checkpoint.keep": 9, "checkpoint.background": background}
    run(tmp_path, tiny(), settings, 1, write_for_an_hour)
    assert names(tmp_path / "run/checkpoints") == ["step-000001", "step-000004"]


def offload_while_saving(stop):
    """Offload the trainer as on shared GPUs, and fail if a save moves anything back."""
    from megarl.trainer.checkpointing.manager import CheckpointManager
    from megarl.trainer.offload import Offloaded

    save, prepared = CheckpointManager.save_if_due, []

    def offloaded_save(manager, *arguments):
        trainer = manager._trainer
        if trainer not in prepared:
            trainer._allocate_host_copies()
            prepared.append(trainer)
        trainer.offload_state()
        trainer.offload_weights()
        with mock.patch.object(Offloaded, "reload", side_effect=AssertionError("reloaded")):
            save(manager, *arguments)
        trainer.reload_state()
        trainer.reload_weights()

    CheckpointManager.save_if_due = offloaded_save


@pytest.mark.parametrize("settings", [{"model.dtype": "bfloat16"}, pytest.param(OFFLOAD, marks=full)])
def test_an_offloaded_trainer_is_saved_without_reloading(settings, tiny, tmp_path):
    settings = settings | EVERY_STEP | {"algorithm.advantage": "gae", "run.steps": 2}
    run(tmp_path / "resident", tiny(), settings | {"train.offload_optimizer": False}, 2)
    run(tmp_path / "offloaded", tiny(), settings, 2, offload_while_saving)
    assert shards(tmp_path / "offloaded/run/checkpoints") == shards(tmp_path / "resident/run/checkpoints")
    assert len(shards(tmp_path / "offloaded/run/checkpoints")) == 8


def have_little_memory(stop):
    from megarl.trainer.checkpointing import background, host_copy

    background._CPU_HOST_FRACTION, host_copy.HostCopy.copy_all = 1e-9, None


def test_a_run_without_room_for_the_copy_says_so_and_saves_without_one(tiny, tmp_path):
    _, notices = run(tmp_path, tiny(), EVERY_STEP | {"run.steps": 2}, 1, have_little_memory)
    assert "training will wait while checkpoints are written" in notices
    assert names(tmp_path / "run/checkpoints") == ["step-000001", "step-000002"]


def record_copies(path, stop):
    from megarl.trainer.checkpointing.host_copy import HostCopy

    copy_all = HostCopy.copy_all

    def recorded(host):
        slices = copy_all(host)
        with path.open("a") as file:
            file.write(f"{sum(pending.read().untyped_storage().nbytes() for pending in slices)}\n")
        return slices

    HostCopy.copy_all = recorded


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=full)])
def test_the_plan_has_the_size_of_the_copy(dtype, tiny, tmp_path):
    settings = EVERY_STEP | {"run.steps": 2, "model.dtype": dtype, "algorithm.advantage": "gae"}
    config, _ = run(tmp_path, tiny(), settings, 2, partial(record_copies, tmp_path / "copies"))
    job = prepare_job(config, ranks=2)
    planned = host_bytes(config, job.model.architecture, job.layout, is_shared=False, on_gpu=False)["checkpoint"]
    assert sum(map(int, (tmp_path / "copies").read_text().split())) == 2 * planned
