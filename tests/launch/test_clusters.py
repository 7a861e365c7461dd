"""Real runs on two nodes under Slurm."""

import re
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from tests.support import oracle
from tests.support.commands import NOISY_REWARD, ROOT, megarl, write_live_config
from tests.support.containers import container_variables
from tests.support.slurm import slurm_cluster, write_program
from tests.support.tiny import read_jsonl

full = pytest.mark.full
RAY, TORCHRUN = "ray.sbatch", "torchrun.sbatch"
PLACED_REWARD = NOISY_REWARD.replace("import zlib", "import os, zlib\nfrom sibling import SCALE").replace(
    "    return",
    """    assert os.environ["MY_API_KEY"] == "planted-0123"
    open(f"node-{os.stat('/proc/self/ns/net').st_ino}", "w").close()
    return SCALE *""",
)
# Until the job is requeued, the third step's rewards never come.
STALLING_REWARD = NOISY_REWARD.replace("import zlib", "import os, pathlib, time, zlib").replace(
    "    return",
    """    if "SLURM_RESTART_COUNT" not in os.environ and os.path.exists("run/rollouts/step-000002.jsonl"):
        pathlib.Path("stalled").touch()
        time.sleep(3600)
    return""",
)
# A few short answers are all wrong, which would leave nothing to learn. So the last number is scored by its nearness.
NEARNESS_REWARD = """
import re

def reward_func(data_source, solution_str, ground_truth, extra_info):
    numbers = re.findall("[0-9]+", solution_str)
    return 1 / (1 + abs(int(numbers[-1]) / float(ground_truth.replace(",", "")) - 1)) if numbers else 0
"""


@pytest.fixture
def cluster():
    with slurm_cluster() as running:
        yield running


def start_and_stall(cluster, script, runtime, model, folder):
    """Submit a run of four steps that saves only when it ends, and return its job in the third step."""
    (folder / "tmp").mkdir()
    variables = container_variables(runtime, folder, model) | {"TMPDIR": str(folder / "tmp")}
    settings = ["run.steps=4", "parallel.pp=2", "reward.timeout_seconds=3600", "run.report=false"]
    job = cluster.submit(script, folder, write_live_config(folder, model, STALLING_REWARD), *settings, **variables)
    job.wait_until((folder / "stalled").exists)
    return job


def assert_resumed_with_every_step_once(output, folder):
    assert re.findall(r"^(?:step (\d)/4|saved .*(step-\d+)|(resuming))", output, re.MULTILINE) == [
        ("1", "", ""), ("2", "", ""), ("", "step-000002", ""),
        ("", "", "resuming"), ("3", "", ""), ("4", "", ""), ("", "step-000004", ""),
    ], output  # fmt: skip
    assert [line["step"] for line in read_jsonl(folder / "run/metrics.jsonl")] == [1, 2, 3, 4]
    assert (folder / "run/hf/config.json").exists() and not list(folder.glob("tmp/ray*"))


@pytest.mark.parametrize(("script", "runtime"), [(TORCHRUN, "pyxis"), pytest.param(RAY, None, marks=full)])
def test_the_time_limit_saves_requeues_and_finishes(script, runtime, cluster, tiny, tmp_path):
    job = start_and_stall(cluster, script, runtime, tiny(), tmp_path)
    job.update("TimeLimit=15")  # Slurm warns at its next check.
    job.wait_until((tmp_path / "run/checkpoints/step-000002").exists)
    job.update("TimeLimit=600")
    assert_resumed_with_every_step_once(job.finish(restarts=1), tmp_path)


@full
@pytest.mark.parametrize(("script", "runtime"), [(RAY, "apptainer"), (TORCHRUN, None)])
def test_a_preemption_saves_requeues_and_finishes(script, runtime, cluster, tiny, tmp_path):
    job = start_and_stall(cluster, script, runtime, tiny(), tmp_path)
    cluster.preempt()
    assert_resumed_with_every_step_once(job.finish(restarts=1), tmp_path)


@full
@pytest.mark.parametrize("script", [TORCHRUN, RAY])
def test_a_dead_node_ends_the_job(script, cluster, tiny, tmp_path):
    job = start_and_stall(cluster, script, None, tiny(), tmp_path)
    cluster.kill_node("node2")
    # The job stays in this state until Slurm gives the node up.
    job.wait_until(lambda: job.record()["JobState"] == "COMPLETING")
    assert (job.record()["ExitCode"], job.record()["Restarts"]) == ("1:0", "0"), job.output()
    assert "ended with status" in job.output()
    cluster.wait_until(lambda: not cluster.job_processes(), 30, cluster.job_processes)


@full
@pytest.mark.parametrize("script", [RAY, TORCHRUN])
def test_two_nodes_train_smollm2_on_gsm8k_with_sglang_and_shared_prefixes(script, cluster, sample_data, tmp_path):
    # The nodes have no way out, so they read the model from the cache.
    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.txt", "model.safetensors"]
    model = Path(snapshot_download(name, allow_patterns=files))
    (tmp_path / "reward.py").write_text(NEARNESS_REWARD)
    settings = ["run.steps=2", "rollout.prompts=2", "rollout.samples=4", "rollout.max_new_tokens=32", "data.eval=null"]
    settings += ["reward.path=reward.py", "reward.workers=1", "checkpoint.final=false"]
    settings += [f"model.path={model}", "run.dir=run", "parallel.pp=2"]
    job = cluster.submit(script, tmp_path, ROOT / "conf/gsm8k_smollm2.yaml", *settings, DATA_DIR=str(sample_data))
    assert "2 sglang engine(s)" in job.finish()
    steps = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [step["rollout/logprob_gap"] < 1e-3 for step in steps] == [True, True]
    assert all(step["train/grad_norm"] > 0 and 0 < step["train/tokens"] < step["train/row_tokens"] for step in steps)
    before, after = (oracle.read_tensors(folder)["model.norm.weight"] for folder in (model, tmp_path / "run/hf"))
    assert not torch.equal(before.float(), after)


@pytest.fixture(scope="module")
def one_node(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-node")
    megarl("train", write_live_config(folder, tiny()), "parallel.pp=2", "rollout.servers=2")
    return folder / "run"


@full
@pytest.mark.xdist_group("nodes")
@pytest.mark.parametrize("script", [RAY, TORCHRUN])
def test_two_nodes_give_the_result_of_one(script, one_node, cluster, tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny(), PLACED_REWARD)
    (tmp_path / "sibling.py").write_text("SCALE = 1")
    # As if it were started by hand, the second Ray node has another folder and none of the user's variables.
    bare = 'case "$*" in node*--head*) ;; node*) cd /; unset MY_API_KEY ;; esac'
    write_program(tmp_path, "megarl", f'#!/bin/sh\n{bare}\nexec {sys.executable} -m megarl "$@"\n')
    arguments = [conf, "reward.path=reward.py", "run.dir=run", "parallel.pp=2"]
    job = cluster.submit(script, tmp_path, *arguments, INTERFACE="fabric", MY_API_KEY="planted-0123")
    assert "2 local engine(s)" in job.finish()
    assert len(list(tmp_path.glob("node-*"))) == 2
    torch.testing.assert_close(
        *(oracle.read_tensors(run / "hf") for run in (tmp_path / "run", one_node)), rtol=0, atol=0
    )


def test_torchrun_refuses_a_head_whose_name_leads_to_loopback(cluster, tiny, tmp_path):
    torchrun = "torchrun --nnodes=2 --node-rank=$SLURM_NODEID --master-addr=node1"
    command = f"{torchrun} -m megarl train {write_live_config(tmp_path, tiny())} cluster.nodes=2"
    srun = ["srun", "--nodes=2", "--kill-on-bad-exit", "sh", "-c", command]
    output = cluster.run(*srun, variables={"GLOO_SOCKET_IFNAME": ""}, status=None)
    assert re.search(r"^error: .*cluster\.interface", output, re.MULTILINE), output
