"""`megarl node`, on a node of the test cluster, whose network leads nowhere."""

import sys

import pytest

from tests.support.slurm import ADDRESSES, slurm_cluster

HEAD = f"{ADDRESSES['node1']}:6380"
# Ray's driver raises its own limit, so the limit is read in a worker.
WORKER = """
import resource, ray

ray.init("auto")
print("limit", ray.get(ray.remote(lambda: resource.getrlimit(resource.RLIMIT_NOFILE)[0]).remote()))
raise SystemExit(75)
"""
KILL_RAYLET = """
import psutil, time

next(process for process in psutil.Process().parent().children() if process.name() == "raylet").kill()
time.sleep(600)
"""


@pytest.fixture
def run(tmp_path):
    temp = tmp_path / ("long" * 10)  # Too long for a socket's path.
    temp.mkdir()
    variables = {"RAY_AUTH_TOKEN": "0" * 64, "TMPDIR": str(temp), "RAY_ADDRESS": HEAD}
    with slurm_cluster() as cluster:
        command = ["prlimit", "--nofile=1024:4096", sys.executable, "-m", "megarl", "node"]
        yield lambda *arguments, status: cluster.run(*command, *arguments, variables=variables, status=status)


def test_a_node_runs_its_command_with_more_open_files_and_removes_its_folder(run, tmp_path):
    assert "limit 4096" in run(HEAD, "--head", "--", sys.executable, "-c", WORKER, status=75)
    assert not list(tmp_path.glob("long*/*"))


@pytest.mark.full
def test_a_node_whose_command_fails_keeps_its_logs(run, tmp_path):
    assert "ended with status 7" in run(HEAD, "--head", "--", "sh", "-c", "exit 7", status=7)
    assert list(tmp_path.glob("long*/ray-*/session_2*/logs/raylet.out"))


def test_a_node_whose_raylet_dies_ends_and_keeps_its_logs(run, tmp_path):
    output = run(HEAD, "--head", "--", sys.executable, "-c", KILL_RAYLET, status=1)
    (log,) = tmp_path.glob("long*/ray-*/session_2*/logs/raylet.out")
    assert f"error: Ray's raylet has died. Its logs are in {log.parent}." in output


def test_a_head_whose_name_leads_to_loopback_is_refused(run):
    assert "node1 is 127.0.1.1, which other nodes cannot reach" in run("node1:6380", "--head", status=2)
