"""An error in a plug-in, a worker or the coordinator names its cause, and the last finished step is saved."""

import asyncio
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from megarl.core.errors import ProcessDied, RunError
from megarl.core.tracebacks import contain_exits, errors_attributed_to
from tests.loop.test_killed_processes import writing_to
from tests.support.commands import NOISY_REWARD, Command, megarl, write_live_config
from tests.support.equality import assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import read_jsonl

full = pytest.mark.full
# Fails once, on the last rank alone, in the update that algorithm.kwargs names.
PLUGINS = """
import pathlib
import torch
from megarl.algorithms.advantages.group_relative import group_advantages
from megarl.algorithms.objectives.clipped import Clipped

calls = []

def is_due(config):
    is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    failed = pathlib.Path(__file__ + ".failed")
    if is_last and len(calls) == config.kwargs["call"] and not failed.exists():
        failed.touch()
        return True

class Faulty(Clipped):
    def kept_lengths(self, lengths):
        calls.append(None)
        if self.config.kwargs["place"] == "lengths" and is_due(self.config):
            {}["missing"]
        return lengths

    def token_loss(self, inputs):
        result = super().token_loss(inputs)
        if is_due(self.config):
            if self.config.kwargs["place"] == "forward":
                {}["missing"]
            result.loss.register_hook(lambda _: {}["missing"])
        return result

def advantages(rewards, groups, config):
    calls.append(None)
    if is_due(config):
        {}["missing"]
    return group_advantages(rewards, groups, config.std, config.std_epsilon)
"""
INFINITE_EXTRAS = NOISY_REWARD.replace("    return", "    score =") + (
    '    return {"score": score, "spread": float("inf" if score > 0.4 else "-inf")}'
)
FAULTY_ENVIRONMENT = """
import os, subprocess, sys
from megarl import Environment

class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")

class Faulty(Environment):
    played = 0

    async def play(self, task, sampler, seed):
        Faulty.played += 1
        if Faulty.played > 24:
            child = subprocess.Popen(["sleep", "20"])
            child.terminate()
            assert child.wait() < 0, "a plug-in can end its children"
            FAULT
        return await super().play(task, sampler, seed)
"""
SIGNALLED = """
import multiprocessing, os, signal, subprocess, time
from megarl.core.system.stop import ignore_stop_signals

ignore_stop_signals()
os.kill(os.getpid(), signal.SIGTERM)
started = subprocess.Popen(["sleep", "60"])
forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
forked.start()
while forked.is_alive():
    forked.terminate()
started.terminate()
assert started.wait() == forked.exitcode == -signal.SIGTERM
"""


def saved(run):
    return [path.name for path in run.glob("checkpoints/*")]


def faulty(folder, setting, call, place="forward"):
    (folder / "plugins.py").write_text(PLUGINS)
    name = {"algorithm.objective": "Faulty", "algorithm.advantage": "advantages"}[setting]
    return {setting: f"{folder}/plugins.py:{name}", "algorithm.kwargs.call": call, "algorithm.kwargs.place": place}


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        (("algorithm.advantage", 2), {}),
        (("algorithm.objective", 4), {"parallel.overlap": True}),
        (("algorithm.objective", 5, "backward"), {"parallel.pp": 2, "train.offload_optimizer": True}),
        (("algorithm.objective", 6, "lengths"), {"parallel.tp": 2}),
        pytest.param(("algorithm.objective", 4), {"algorithm.advantage": "gae"}, marks=full),
    ],
    ids=["advantage", "first update", "second update", "third update", "after the critic's updates"],
)
def test_a_plugin_that_raises_on_one_rank_loses_no_finished_step(fault, settings, tiny, tmp_path):
    """A step has three updates, so after the fourth the weights must be rolled back."""
    with pytest.raises(RunError, match=rf"(?s)^{fault[0]} failed:\n  File \S+plugins.py.*KeyError: 'missing'$"):
        replay(replay_config(tmp_path, tiny(), settings | faulty(tmp_path, *fault)), 2)
    assert saved(tmp_path / "run") == ["step-000001"]
    fixed = replay_config(tmp_path, tiny(), settings)
    replay(fixed, 2)
    assert_matches_oracle(fixed)


def lose_rows_in_the_fifth_update(stop):
    """Make one rank's fetch fail, as it does when the worker that holds the rows has died."""
    from megarl.rollout.sources.replay import Replay
    from megarl.trainer.learner import Learner

    update, rollout, updates = Learner.update, Replay.next, []

    def fetch(rows, numbers):
        if len(updates) == 4 and torch.distributed.get_rank() == 1:
            raise ProcessDied("A process of the run died")
        return rows.fetch(numbers)

    Learner.update = lambda *arguments: updates.append(None) or update(*arguments)
    Replay.next = lambda *arguments: replace(rows := rollout(*arguments), fetch=partial(fetch, rows))


def test_rows_that_are_lost_between_updates_lose_no_finished_step(tiny, tmp_path):
    config = replay_config(tmp_path, tiny())
    with pytest.raises(ProcessDied):
        replay(config, 2, lose_rows_in_the_fifth_update)
    assert saved(tmp_path / "run") == ["step-000001"]
    replay(config)
    assert_matches_oracle(config)


def have_little_memory(stop):
    from megarl.trainer.checkpointing import rollback

    rollback._MAX_HOST_FRACTION = 1e-9


def test_a_run_without_room_for_a_rollback_says_so_at_its_start(tiny, tmp_path):
    events = replay(replay_config(tmp_path, tiny()), inject=have_little_memory)
    assert any("Set checkpoint.rollback=true" in getattr(event, "text", "") for event in events)


def test_an_actor_survives_stop_signals_and_its_children_do_not():
    megarl(program=("-c", SIGNALLED))


def test_the_run_shows_a_plugins_own_traceback_and_restarts(tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny(), INFINITE_EXTRAS), tmp_path / "run"
    settings = [f"{key}={value}" for key, value in faulty(tmp_path, "algorithm.objective", 4).items()]
    before, _, after = megarl("train", conf, *settings, "train.minibatch_rows=6", "run.max_restarts=1").partition(
        "restart 1 of 1"
    )
    error = before[before.index("error: ") :].splitlines()
    assert "plugins.py" in error[1] and error[-1] == "KeyError: 'missing'" and len(error) < 8
    assert "resuming from" in after and "step-000001" in after
    assert [(line["step"], line["reward/extra/spread"]) for line in read_jsonl(run / "metrics.jsonl")] == [
        (step, None) for step in (1, 2, 3)
    ]


@full
def test_shared_devices_roll_back_from_what_was_offloaded(tiny, tmp_path):
    conf, run, whole = write_live_config(tmp_path, tiny()), tmp_path / "run", tmp_path / "whole"
    settings = [f"{key}={value}" for key, value in faulty(tmp_path, "algorithm.objective", 4).items()]
    settings += ["train.minibatch_rows=6", "rollout.engine=sglang", "rollout.push=shared_memory"]
    assert "KeyError" in megarl("train", conf, *settings, status=1)
    megarl("train", conf, *settings[3:4], f"rollout.replay={run}/rollouts", f"run.dir={whole}", "run.steps=1")
    for name in (path.relative_to(whole) for path in whole.glob("checkpoints/step-000001/*.distcp")):
        assert (run / name).read_bytes() == (whole / name).read_bytes()
    assert saved(run) == saved(whole) == ["step-000001"]


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        ("raise Unpicklable(1, 2)", "Unpicklable: 1 and 2"),
        pytest.param("sys.exit(3)", "SystemExit: 3", marks=full),
        pytest.param("os._exit(3)", "A process of the run died", marks=full),
    ],
)
def test_an_error_in_a_worker_saves_the_last_step(fault, shown, tiny, tmp_path):
    (tmp_path / "env.py").write_text(FAULTY_ENVIRONMENT.replace("FAULT", fault))
    conf = write_live_config(tmp_path, tiny())
    output = megarl("train", conf, f"rollout.environment={tmp_path}/env.py:Faulty", status=1)
    assert shown in output and "Traceback" not in output and saved(tmp_path / "run") == ["step-000002"]


@full
@pytest.mark.parametrize("victim", ["coordinator", "worker-0"])
def test_a_dead_actor_on_shared_devices_saves_the_last_step(victim, tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny()), tmp_path / "run"
    settings = ["rollout.engine=sglang", "rollout.push=shared_memory", "rollout.servers=1", "parallel.dp=2"]
    with Command("train", conf, *settings, "run.steps=9999") as command:
        command.wait_until((run / "rollouts/step-000003.jsonl").exists)
        writing_to(command, run / f"logs/{victim}.log")[0].kill()
        assert "A process of the run died" in command.finish(1)
    assert saved(run) == [f"step-{read_jsonl(run / 'metrics.jsonl')[-1]['step']:06d}"]


def test_an_exit_in_a_task_of_a_plugin_is_an_error_that_leaves_the_loop_running():
    async def leave():
        sys.exit(3)

    async def play():
        contain_exits()
        with pytest.raises(RunError, match=r"(?s)in leave.*SystemExit: 3"), errors_attributed_to("rollout.environment"):
            await asyncio.gather(leave(), asyncio.sleep(0))
        return await asyncio.create_task(asyncio.sleep(0, "still running"))

    assert asyncio.run(play()) == "still running"
