"""Which server samples which prompt, and which step trains on it, with the real coordinator and simulated servers."""

import asyncio
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from megarl import load_config
from megarl.core.errors import RunError, ServerLost
from megarl.launch.preflight import prepare_evaluation
from megarl.planning.job import Resume, RunState
from megarl.rollout import engine_pool
from tests.support.commands import write_live_config
from tools.benchmarks.cluster import long_tailed
from tools.benchmarks.simulated_cluster import SimulatedCluster, SimulatedWorker
from tools.benchmarks.simulated_server import SimulatedLoop


@pytest.fixture
def simulate(tiny, tmp_path):
    """Return a function that runs some steps, and returns the cluster and its turns."""
    conf = write_live_config(tmp_path, tiny())

    def run(settings, servers, lengths, steps=(1,), state=None):
        job = prepare_evaluation(load_config(conf, ["run.save_rollouts=false", *settings.split()]), None)
        job = replace(job, resume=state and Resume(job.model, state, ""))

        async def play():
            cluster = SimulatedCluster(job, servers, lengths)
            return cluster, [await cluster.step(step) for step in steps]

        return asyncio.run(play(), loop_factory=SimulatedLoop)

    return run


def positions(turn):
    """Return the place in the data of each group that a step trains on."""
    index = turn.rollout.index
    return [int(reward) for reward in dict(zip(index.group.tolist(), index.reward.tolist(), strict=True)).values()]


def prompts_of(worker, samples):
    return {seed // samples for seed in worker.server.seeds}


def test_with_enough_prompts_a_group_stays_on_one_server(simulate):
    cluster, (turn,) = simulate("rollout.prompts=7", 3, lambda _: [[10]] * 4)
    assert [prompts_of(worker, 4) for worker in cluster.workers] == [{0, 3, 6}, {1, 4}, {2, 5}]
    assert positions(turn) == list(range(7))


def test_a_free_server_takes_the_next_group(simulate):
    def lengths(position):
        return [[1000 if position == 0 else 10]] * 4

    cluster, (turn,) = simulate("rollout.prompts=9 rollout.concurrency=4", 2, lengths)
    assert [prompts_of(worker, 4) for worker in cluster.workers] == [{0}, set(range(1, 9))]
    assert positions(turn) == list(range(9))


def test_one_slow_episode_does_not_hold_its_whole_groups_room(simulate):
    _, (turn,) = simulate("rollout.prompts=8 rollout.concurrency=8", 2, lambda _: [[1000], [1], [1], [1]])
    assert turn.seconds < 1.1 * 1000 * 0.02  # All eight slow episodes ran side by side.


@pytest.mark.parametrize(("servers", "used"), [(4, 4), (5, 5), (20, 8)])
def test_groups_are_split_over_idle_servers_and_an_episode_stays_on_its_own(servers, used, simulate):
    cluster, _ = simulate("rollout.prompts=2", servers, lambda _: [[5 + n, 9 - n, 3] for n in range(4)])
    turns_by_episode = [Counter(worker.server.seeds) for worker in cluster.workers]
    assert sum(map(bool, turns_by_episode)) == used
    assert sorted(item for turns in turns_by_episode for item in turns.items()) == [(seed, 3) for seed in range(8)]
    assert all(len(prompts_of(worker, 4)) <= 1 and worker._playing.load.value == 0 for worker in cluster.workers)


def test_an_environments_error_reaches_the_ranks_from_the_queue(simulate):
    def lengths(position):
        if position == 5:
            raise RunError("no such problem")
        return [[10]] * 4

    with pytest.raises(RunError, match="no such problem"):
        simulate("rollout.prompts=8 rollout.concurrency=4", 2, lengths)


def test_a_step_trains_on_the_groups_that_finish_first_and_waits_for_the_rest_only_at_the_bound(simulate):
    def lengths(position):
        return [[100_000 if position == 1 else 10 + position]] * 4

    _, turns = simulate("rollout.prompts=2 rollout.max_staleness=2 run.steps=4", 2, lengths, steps=range(1, 5))
    assert [positions(turn) for turn in turns] == [[0, 2], [3, 4], [1, 5], [6, 7]]
    assert [turn.rollout.metrics["rollout/max_staleness"] for turn in turns] == [0, 0, 2, 1]
    assert [turn.seconds > 100 for turn in turns] == [False, False, True, False]


@pytest.mark.parametrize("settings", ["", "rollout.extra_prompts=6", "rollout.concurrency=8"])
@pytest.mark.parametrize("staleness", [1, 3])
def test_each_prompt_trains_once_within_the_bound_across_a_resume(staleness, settings, simulate):
    settings += f" rollout.prompts=6 rollout.samples=8 rollout.max_staleness={staleness} run.steps=null run.epochs=10"
    _, before = simulate(settings, 4, long_tailed, steps=range(1, 8))
    cursor = before[-1].rollout.tasks[""].cursor
    assert cursor.pending
    _, after = simulate(settings, 4, long_tailed, steps=range(8, 18), state=RunState(7, cursor=cursor))
    steps = [positions(turn) for turn in before + after]
    assert [len(step) for step in steps] == [6] * 16 + [4]
    assert sorted(position for step in steps for position in step) == list(range(100))
    assert 0 < max(turn.rollout.metrics["rollout/max_staleness"] for turn in before + after) <= staleness
    assert after[-1].rollout.tasks[""].cursor.pending == ()


def test_dynamic_sampling_keeps_the_bound_and_leaves_nothing_in_flight(simulate):
    settings = "rollout.prompts=6 rollout.samples=8 rollout.max_staleness=1 rollout.dynamic_rounds=9 run.steps=6"
    _, turns = simulate(settings, 4, long_tailed, steps=range(1, 7))
    trained, cursor = [position for turn in turns for position in positions(turn)], turns[-1].rollout.tasks[""].cursor
    assert len(trained) == 36 and cursor.pending == ()
    assert sorted(trained) == [position for position in range(cursor.issued) if position % 3]
    assert max(turn.rollout.metrics["rollout/max_staleness"] for turn in turns) == 1


def test_partial_rollouts_number_their_prompts_as_whole_steps_would(simulate, monkeypatch):
    indices, play_one = {}, SimulatedWorker._play_one

    async def recorded(worker, assignment, sampler):
        indices[assignment.position] = assignment.prompt.index
        return await play_one(worker, assignment, sampler)

    monkeypatch.setattr(SimulatedWorker, "_play_one", recorded)
    simulate("rollout.prompts=4 rollout.samples=8 rollout.max_staleness=1 run.steps=3", 2, long_tailed, (1, 2, 3))
    assert indices == {position: position % 4 for position in range(12)}


def test_a_rank_that_still_broadcasts_learns_of_a_server_that_died_after_it_answered(simulate):
    cluster, _ = simulate("", 2, lambda _: [[1]])

    async def lose_a_server():
        coordinator = cluster.coordinator
        coordinator._interruption = asyncio.Future()
        await coordinator.raise_if_lost()
        coordinator._interruption.set_result(ServerLost("It died."))
        await coordinator.raise_if_lost()

    handle = mock.Mock(**{"raise_if_lost.remote": lambda: asyncio.run(lose_a_server())})
    has_answered = SimpleNamespace(wait=lambda calls, timeout: (calls, []))
    with mock.patch.multiple(engine_pool, ray=has_answered, ray_result=lambda call: call), pytest.raises(ServerLost):
        engine_pool.RayEnginePool(handle, stop=None).receive(1).raise_if_failed()
