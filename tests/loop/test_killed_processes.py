"""When its processes are killed or frozen, a run continues with every prompt trained once, or names the cause."""

import contextlib
from collections import Counter
from statistics import median

import psutil
import pytest
import torch
from ray.exceptions import OutOfMemoryError

from megarl.config.load import load_any_config
from megarl.core.errors import ProcessDied, RunError
from megarl.launch.rank_failures import host_memory_advice
from megarl.models.families import read_architecture
from megarl.rollout.ray_calls import plain_errors
from tests.support.commands import NOISY_REWARD, ROOT, Command, megarl, write_live_config
from tests.support.equality import replay_config
from tests.support.ranks import replay
from tests.support.tiny import read_jsonl
from tests.tools.test_rehearsal import QWEN2
from tools.rehearsal.report import planned_job

full = pytest.mark.full
DYING_REWARD = NOISY_REWARD.replace("import zlib", "import os, zlib").replace(
    "    return",
    """    if not os.path.exists(__file__ + ".died"):
        open(__file__ + ".died", "w").close()
        os.kill(os.getpid(), 9)
    return""",
)


def writing_to(command, log):
    """Return the run's processes whose output goes to `log`, oldest first."""
    found = []
    for process in command.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] * any(file.path == str(log) and file.fd == 1 for file in process.open_files())
    return sorted(found, key=psutil.Process.create_time)


def times_trained(run):
    groups = {(path, row["group"], row["answer"]) for path in run.glob("rollouts/*") for row in read_jsonl(path)}
    return Counter(answer for *_, answer in groups)


@pytest.mark.parametrize(
    ("faults", "overrides"),
    [
        ([("kill", "update_weights_from")], ""),
        pytest.param([("kill", "update_weights_from")], "parallel.pp=2 rollout.servers=2", marks=full),
        pytest.param(
            [("kill", "generate"), ("suspend", "generate")], "rollout.servers=2 rollout.hang_minutes=0.2", marks=full
        ),
        pytest.param([("kill", "generate"), ("kill", "update_weights_from")], "rollout.push=shared_memory", marks=full),
    ],
    ids=["mid-push", "mid-push from two stages", "mid-rollout and hung", "shared"],
)
def test_a_lost_server_and_a_dead_reward_worker_are_replaced(faults, overrides, tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny(), DYING_REWARD), tmp_path / "run"
    log, settings = run / "logs/sglang-0.log", ["rollout.engine=sglang", "rollout.server_args.log_level_http=info"]
    settings += ["rollout.bucket_mb=0.001", "rollout.concurrency=2", "rollout.prompts=2", "run.steps=10"]
    with Command("train", conf, *settings, *overrides.split()) as command:
        for number, (action, route) in enumerate(faults):
            command.wait_until((run / f"rollouts/step-00000{1 + 4 * number}.jsonl").exists)
            server, seen = writing_to(command, log), log.read_text().count(f"POST /{route}")
            command.wait_until(lambda: log.read_text().count(f"POST /{route}") > seen)  # noqa: B023
            for process in server[:1] if action == "kill" else server[1:]:  # A hang leaves its HTTP side alive.
                getattr(process, action)()
        output = command.finish(0)
    lines = read_jsonl(run / "metrics.jsonl")
    assert output.count("starting another server") == lines[-1]["rollout/restarts"] == len(faults)
    assert all(line["rollout/logprob_gap"] < 1e-3 for line in lines), "the new server has the current weights"
    assert times_trained(run) == {str(8 * n): 2 for n in range(10)}
    assert 1 <= lines[0]["reward/errors"] <= 2 and not any(line["reward/errors"] for line in lines[1:])


@full
def test_a_dead_rank_is_named_and_the_job_restarts_itself_as_often_as_allowed(tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny()), tmp_path / "run"
    settings = ["parallel.dp=2", "run.max_restarts=1", "run.save_every=2", "run.steps=40", "rollout.prompts=1"]
    with Command("train", conf, *settings) as command:
        for step, rank in ((3, 1), (22, 0)):
            command.wait_until((run / f"rollouts/step-{step:06d}.jsonl").exists)
            command.wait_until(lambda: any(run.glob("checkpoints/step-*")))
            writing_to(command, run / f"logs/rank-{rank}.log")[0].kill()
        output = command.finish(1)
    assert "Rank 1 on 127.0.0.1 died" in output.partition("restart 1 of 1")[0] and "resuming from" in output
    assert "Rank 0 on 127.0.0.1 died" in output.partition("restart 1 of 1")[2] and "restart 2" not in output
    answers = [read_jsonl(run / f"rollouts/step-{step:06d}.jsonl")[0]["answer"] for step in range(1, 21)]
    assert len(set(answers[:10])) == len(set(answers[10:])) == 10


@full
def test_a_stuck_rank_ends_the_job_and_is_named(tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny()), tmp_path / "run"
    with Command("train", conf, "parallel.dp=2", "cluster.timeout_minutes=0.4", "run.steps=9999") as command:
        command.wait_until((run / "rollouts/step-000002.jsonl").exists)
        writing_to(command, run / "logs/rank-1.log")[0].suspend()
        assert "Rank 1 on 127.0.0.1 is stuck" in command.finish(1)


@full
def test_a_lone_rank_that_hangs_in_its_update_ends_the_job(tiny, tmp_path):
    (tmp_path / "hang.py").write_text("import time\n\ndef advantages(*_):\n    time.sleep(9999)")
    settings = [f"algorithm.advantage={tmp_path}/hang.py:advantages", "cluster.timeout_minutes=0.3"]
    output = megarl("train", write_live_config(tmp_path, tiny()), *settings, status=1)
    assert "Rank 0 on 127.0.0.1 is stuck: its update made no progress" in output


def allocate_too_much(stop):
    from megarl.trainer.head import Head

    Head.logits = lambda *_: torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_names_the_settings(tiny, tmp_path):
    with pytest.raises(RunError, match=r"Rank 0 .* ran out of host memory\. .* lower train\.max_tokens") as raised:
        replay(replay_config(tmp_path, tiny()), inject=allocate_too_much)
    assert "offload_optimizer=true" not in str(raised.value), "offloading does not free host memory"


@pytest.mark.parametrize(
    ("colocate", "setting"), [("true", "cluster.colocate=false"), ("false", "turn off train.offload_optimizer")]
)
def test_advice_on_a_gpu_nodes_host_memory_names_what_fills_it(colocate, setting):
    config = load_any_config(ROOT / "conf/grpo_qwen2_5_7b.yaml", [f"cluster.colocate={colocate}"])
    assert setting in host_memory_advice(planned_job(config, read_architecture(QWEN2, ""), 8)[0])


@full
def test_a_rank_that_ray_kills_for_memory_is_explained(tiny, tmp_path):
    always_full = {"RAY_memory_usage_threshold": "0.001"}
    output = megarl("train", write_live_config(tmp_path, tiny()), "run.steps=9999", environment=always_full, status=1)
    assert "Rank 0 on 127.0.0.1 died: Ray killed it because the machine ran out of host memory. Set" in output
    assert "Traceback" not in output


def test_a_rollout_worker_that_ray_kills_for_memory_is_explained():
    with pytest.raises(ProcessDied, match=r"ran out of host memory\. Ray says:\n22 GB used$"), plain_errors():
        raise OutOfMemoryError("22 GB used\nA long list of processes")


@full
def test_300_steps_leave_memory_files_and_threads_flat(tiny, tmp_path):
    conf, run, used = write_live_config(tmp_path, tiny()), tmp_path / "run", []
    settings = [
        "rollout.engine=sglang",
        "run.steps=300",
        "run.save_every=70",
        "rollout.prompts=1",
        "rollout.max_new_tokens=4",
    ]
    with Command("train", conf, *settings) as command:
        for step in (100, 290):
            command.wait_until((run / f"rollouts/step-{step:06d}.jsonl").exists)
            processes = command.processes()
            counts = [(p.memory_info().rss - p.memory_info().shared, p.num_fds(), p.num_threads()) for p in processes]
            used.append([len(processes), *map(sum, zip(*counts, strict=True))])
        command.finish(0)
    times = [line["time/step"] for line in read_jsonl(run / "metrics.jsonl")]
    print(f"processes, bytes, files, threads: {used}; median step: {median(times[50:100])}, {median(times[250:])}")
    for (before, after), allowed in zip(zip(*used, strict=True), (0, 60e6, 20, 10), strict=True):
        assert after - before <= allowed, used
