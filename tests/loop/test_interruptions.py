"""Whole runs that are killed or told to stop, and resumed with the same command."""

import contextlib
import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest

from megarl.core.system.processes import kill
from tests.support.commands import NOISY_REWARD, Command, megarl, write_live_config
from tests.support.tiny import read_jsonl

# Hangs while a file of this name is beside it, which holds a rollout under way.
WAITING_REWARD = "import os, time\n" + NOISY_REWARD.replace(
    "    return",
    """    while os.path.exists(__file__ + ".wait"):
        open(__file__ + ".waiting", "w").close()
        time.sleep(0.05)
    return""",
)


def signal_all(command, number):
    for process in command.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def untimed(run):
    lines, measured = read_jsonl(run / "metrics.jsonl"), ("time/", "speed/", "memory/")
    return [{name: value for name, value in line.items() if not name.startswith(measured)} for line in lines]


KILLS = [(3, "any"), (10, "saving"), (17, "launcher only")]


@pytest.mark.parametrize(
    ("torchrun", "kills"), [(0, KILLS[1:2]), *(pytest.param(ranks, KILLS, marks=pytest.mark.full) for ranks in (0, 2))]
)
def test_a_run_killed_again_and_again_ends_bit_identical(torchrun, kills, tiny, tmp_path):
    conf, whole, run = write_live_config(tmp_path, tiny("qwen3")), tmp_path / "whole", tmp_path / "run"
    arguments = ["train", conf, "run.steps=30", "run.save_every=2", "train.minibatch_rows=6", "optim.schedule=cosine"]
    arguments += [f"data.eval={tmp_path}/train.jsonl", "eval.every=4", "optim.warmup_steps=3", "optim.lr=0.003"]
    megarl(*arguments, f"run.dir={whole}", torchrun=torchrun)

    rng = random.Random(0)
    for step, moment in kills:
        with Command(*arguments, torchrun=torchrun) as command:
            command.wait_until((run / f"rollouts/step-{step:06d}.jsonl").exists)
            ranks = [p for p in command.processes() if "Rank" in p.name() or p.ppid() == command.process.pid]
            while moment == "saving":  # Freeze the ranks, so that the kill is certain to land inside a save.
                command.wait_until(lambda: any(run.glob("checkpoints/.step-*[0-9].partial")))
                for rank in ranks:
                    rank.suspend()
                if any(run.glob("checkpoints/.step-*[0-9].partial")):
                    break
                for rank in ranks:
                    rank.resume()
            time.sleep(rng.uniform(0, 0.3))
            if moment == "launcher only":
                command.process.kill()
            else:
                signal_all(command, signal.SIGKILL)
            command.finish(-signal.SIGKILL)
    assert "resuming from" in megarl(*arguments, torchrun=torchrun)

    assert untimed(run) == untimed(whole)
    for path in [*whole.glob("hf/*"), *whole.glob("rollouts/*")]:
        assert path.read_bytes() == (run / path.relative_to(whole)).read_bytes(), path.name
    trained = Counter(row["answer"] for path in run.glob("rollouts/*") for row in read_jsonl(path))
    assert set(trained.values()) == {30 * 3 * 4 / 10}, "each prompt trains once an epoch"


@pytest.mark.parametrize(
    ("torchrun", "target", "number", "engine"),
    [
        (0, "every process", signal.SIGTERM, "local"),
        pytest.param(0, "every process", signal.SIGTERM, "sglang", marks=pytest.mark.full),
        pytest.param(2, "launcher", signal.SIGTERM, "sglang", marks=pytest.mark.full),
        pytest.param(0, "launcher", signal.SIGUSR1, "sglang", marks=pytest.mark.full),
        pytest.param(2, "every process", signal.SIGTERM, "sglang", marks=pytest.mark.full),
    ],
)
def test_a_stop_abandons_the_rollout_saves_and_asks_for_a_requeue(torchrun, target, number, engine, tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny(), WAITING_REWARD), tmp_path / "run"
    arguments = ["train", conf, f"rollout.engine={engine}", "reward.timeout_seconds=9999"]
    with Command(*arguments, "run.steps=9999", torchrun=torchrun) as command:
        command.wait_until((run / "rollouts/step-000002.jsonl").exists)
        (tmp_path / "reward.py.wait").touch()
        command.wait_until((tmp_path / "reward.py.waiting").exists)
        finished = len(read_jsonl(run / "metrics.jsonl"))
        os.kill(command.process.pid, number) if target == "launcher" else signal_all(command, number)
        # torchrun gives its ranks 30 seconds, and then exits with a status of its own.
        assert "The same command resumes" in command.finish(None if torchrun else 75)
    assert [path.name for path in run.glob("checkpoints/*")] == [f"step-{finished:06d}"]

    (tmp_path / "reward.py.wait").unlink()
    megarl(*arguments, f"run.steps={finished + 1}", torchrun=torchrun)
    lines = read_jsonl(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, finished + 2))
    assert lines[-1]["rollout/logprob_gap"] < 1e-3, "the server must have the resumed weights before it samples"


@pytest.mark.full
def test_without_restarts_a_server_that_dies_ends_the_run_with_its_last_step_saved(tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny()), tmp_path / "run"
    settings = ["rollout.engine=sglang", "rollout.max_restarts=0", "run.steps=9999", "parallel.tp=2"]
    with Command("train", conf, *settings) as command:
        command.wait_until((run / "rollouts/step-000003.jsonl").exists)
        kill([process for process in command.processes() if "megarl.engines.sglang.main" in process.cmdline()])
        output = command.finish(status=1)
    assert "error: " in output and "server" in output
    last = read_jsonl(run / "metrics.jsonl")[-1]["step"]
    assert [path.name for path in run.glob("checkpoints/*")] == [f"step-{last:06d}"]
