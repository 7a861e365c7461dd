"""A real SGLang server whose two ranks are on two nodes, with expert parallelism and data-parallel attention."""

import contextlib
import json
from pathlib import Path

import psutil
import pytest

from tests.support.commands import NOISY_REWARD, write_live_config
from tests.support.slurm import ADDRESSES, slurm_cluster, write_program
from tests.support.tiny import read_jsonl

full = pytest.mark.full
SERVER = ["rollout.engine=sglang", "rollout.tp=2", "rollout.ep=2"]
# The second step's rewards wait until the test has looked at the running server.
WAITING_REWARD = NOISY_REWARD.replace("import zlib", "import os, pathlib, time, zlib").replace(
    "    return",
    """    metrics = pathlib.Path("run/metrics.jsonl")
    while metrics.exists() and metrics.read_text() and not os.path.exists("go"):
        pathlib.Path("waiting").touch()
        time.sleep(0.1)
    return""",
)


@pytest.fixture
def cluster():
    with slurm_cluster() as running:
        yield running


def start_and_wait(cluster, script, model, folder, *settings):
    """Submit a run, and return its job in the second step."""
    conf = write_live_config(folder, model, WAITING_REWARD)
    job = cluster.submit(script, folder, conf, *SERVER, "parallel.ep=2", "run.report=false", *settings)
    job.wait_until((folder / "waiting").exists)
    return job


def writing_to(log):
    """Return the processes whose output goes to `log`, oldest first."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            found += [process] * Path(f"/proc/{process.pid}/fd/1").samefile(log)
    return sorted(found, key=psutil.Process.create_time)


def listening_hosts(processes):
    """Return the IP addresses at which the processes listen, as the kernel's tables of their node show them."""
    hosts = set()
    for process in processes:
        sockets = set()
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                sockets.add(str(descriptor.readlink()))
        for table in ("tcp", "tcp6"):
            for fields in map(str.split, Path(f"/proc/{process.pid}/net/{table}").read_text().splitlines()[1:]):
                if fields[3] == "0A" and f"socket:[{fields[9]}]" in sockets:
                    hosts.add(".".join(map(str, bytes.fromhex(fields[1][-13:-5])[::-1])))
    return hosts


def assert_trained_on_the_servers_weights(folder):
    steps = read_jsonl(folder / "run/metrics.jsonl")
    print("logprob gaps:", [step["rollout/logprob_gap"] for step in steps])
    assert [step["rollout/logprob_gap"] < 1e-3 and step["train/grad_norm"] > 0 for step in steps] == [True] * 3
    return steps


def test_it_samples_and_takes_pushes_on_the_trainers_devices(cluster, tiny, tmp_path):
    settings = ["rollout.attention_dp=2", "rollout.push=shared_memory"]
    job = start_and_wait(cluster, "torchrun.sbatch", tiny("qwen3_moe"), tmp_path, *settings)
    first, (_actor, *second) = (writing_to(tmp_path / f"run/logs/sglang-0{end}.log") for end in ("", "-node-1"))
    assert [listening_hosts(first), listening_hosts(second)] == [{"127.0.0.1", ip} for ip in ADDRESSES.values()]
    (tmp_path / "go").touch()
    assert "1 sglang engine(s) of 2 nodes each on the same devices" in job.finish()
    assert_trained_on_the_servers_weights(tmp_path)


@full
@pytest.mark.parametrize(
    ("script", "victim", "settings"),
    [
        ("ray.sbatch", 0, "rollout.server_args.nnodes=2"),
        ("torchrun.sbatch", 1, "rollout.attention_dp=2 rollout.push=shared_memory"),
    ],
    ids=["the Ray actor, with broadcasts", "the follower, with shared memory"],
)
def test_a_loss_on_its_second_node_replaces_the_whole_server(script, victim, settings, cluster, tiny, tmp_path):
    job = start_and_wait(cluster, script, tiny("qwen3_moe"), tmp_path, *settings.split())
    first, second = (writing_to(tmp_path / f"run/logs/sglang-0{end}.log") for end in ("", "-node-1"))
    second[victim].kill()
    job.wait_until(lambda: "starting another server" in job.output())
    job.wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in first + second))
    (tmp_path / "go").touch()
    assert "sglang-0.log" in job.finish()
    assert assert_trained_on_the_servers_weights(tmp_path)[-1]["rollout/restarts"] == 1


@full
def test_an_evaluation_samples_on_it(cluster, tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny("qwen3_moe"))
    # The script's command is `megarl node ... -- megarl train`.
    write_program(
        tmp_path, "megarl", '#!/bin/sh\n[ "$1" = train ] && shift && set -- eval "$@"\nexec python -m megarl "$@"\n'
    )
    settings = ["rollout.attention_dp=2", "rollout.server_args.nnodes=2", f"data.eval={tmp_path}/train.jsonl"]
    cluster.submit("ray.sbatch", tmp_path, conf, *SERVER, *settings).finish()
    (benchmark,) = json.loads((tmp_path / "run/eval/1/results.json").read_text())["benchmarks"].values()
    assert benchmark["problems"] == 10 and (tmp_path / "run/eval/1/logs/sglang-0-node-1.log").exists()
