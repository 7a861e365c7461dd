"""The sbatch scripts under real Slurm, with a small program in the place of megarl and torchrun."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import ROOT
from tests.support.containers import container_variables
from tests.support.slurm import ADDRESSES, DEFAULT_MEGABYTES_PER_CPU, slurm_cluster, write_program

full = pytest.mark.full
RAY, TORCHRUN = "ray.sbatch", "torchrun.sbatch"
# It runs until a file `exit-NODE` gives its status. After a signal it saves until the file `saved` exists, and then
# exits as megarl or torchrun would. A requeued job ends at once.
PROGRAM = """#!{python} -I
import json, os, signal, socket, sys, time
from pathlib import Path

node, signals = socket.gethostname(), []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: signals.append(number) or Path(f"signalled-{{node}}").touch())
if "--head" in sys.argv:
    time.sleep(1.5)
    listener = socket.create_server(("", 6380))
elif "node" in sys.argv:
    socket.create_connection(sys.argv[2].split(":")).close()
exec(os.environ.get("AT_START", ""))
Path(f"{{node}}.json").write_text(json.dumps({{"arguments": sys.argv[1:], **os.environ}}))
if "SLURM_RESTART_COUNT" in os.environ:
    sys.exit()
while not (signals and Path("saved").exists()):
    if Path(f"exit-{{node}}").exists():
        sys.exit(int(Path(f"exit-{{node}}").read_text() or 0))
    time.sleep(0.05)
exec(os.environ.get("AT_SAVE", ""))
Path(f"saved-{{node}}").write_text(str(len(signals)))
sys.exit(1 if "--nnodes" in sys.argv else 75 if "--head" in sys.argv else 0)
"""


@pytest.fixture
def folder(tmp_path):
    for name in ("megarl", "torchrun"):
        write_program(tmp_path, name, PROGRAM.format(python=sys.executable))
    return tmp_path


@pytest.fixture
def cluster():
    with slurm_cluster() as running:
        yield running


def start(cluster, script, folder, *arguments, **options):
    job = cluster.submit(script, folder, *arguments, **options)
    job.wait_until(lambda: on_both_nodes(folder, "{}.json"))
    return job


def on_both_nodes(folder, pattern):
    return all((folder / pattern.format(node)).exists() for node in ADDRESSES)


def finish_well(job, folder):
    """Return what the program saw on each node."""
    for node in ADDRESSES:
        (folder / f"exit-{node}").touch()
    job.finish()
    return [json.loads((folder / f"{node}.json").read_text()) for node in ADDRESSES]


def test_the_shell_scripts_pass_shellcheck():
    scripts = [
        path for pattern in ("examples/**/*.sh", "examples/**/*.sbatch", "tools/*.sh") for path in ROOT.glob(pattern)
    ]
    checked = subprocess.run(
        [Path(sys.prefix, "bin/shellcheck"), "-x", ".ci/run", *scripts], cwd=ROOT, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize("script", [RAY, pytest.param(TORCHRUN, marks=full)])
@pytest.mark.parametrize(("names_on_loopback", "interface"), [(True, ""), (False, ""), (True, "fabric")])
def test_every_node_gets_its_gpus_and_a_head_that_it_can_reach(script, names_on_loopback, interface, folder):
    with slurm_cluster(names_on_loopback) as cluster:
        seen = finish_well(start(cluster, script, folder, "my.yaml", "run.dir=a b", INTERFACE=interface), folder)
    assert all(ADDRESSES["node1"] in " ".join(node["arguments"]) for node in seen)
    assert all(node["CUDA_VISIBLE_DEVICES"] == "0,1,2,3,4,5,6,7" for node in seen)
    assert {"my.yaml", "run.dir=a b", "cluster.nodes=2"} <= set(seen[0]["arguments"])
    assert ("cluster.interface=fabric" in seen[0]["arguments"]) == bool(interface)
    if script == RAY:
        assert seen[0]["RAY_AUTH_TOKEN"] == seen[1]["RAY_AUTH_TOKEN"] and len(seen[0]["RAY_AUTH_TOKEN"]) == 64


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"INTERFACE": "ib7"}, "Set INTERFACE"), ({"IMAGE": "absent.sqsh"}, "IMAGE: absent.sqsh does not exist")],
)
def test_a_wrong_variable_ends_the_job_with_its_name(variables, message, cluster, folder):
    assert message in cluster.submit(RAY, folder, **variables).finish("FAILED", 2)


@pytest.mark.parametrize("script", [pytest.param(RAY, marks=full), TORCHRUN])
def test_a_job_may_use_more_than_the_sites_default_memory(script, folder):
    fill = f"held = b'x' * {4 * DEFAULT_MEGABYTES_PER_CPU} * 2**20"
    with slurm_cluster(constrain_memory=True) as cluster:
        by_default = cluster.run("srun", "--exclusive", "--nodes=1", sys.executable, "-c", fill, status=None)
        assert "oom-kill" in by_default
        finish_well(start(cluster, script, folder, AT_START=fill), folder)


@pytest.mark.parametrize("script", [pytest.param(RAY, marks=full), TORCHRUN])
@pytest.mark.parametrize("runtime", ["pyxis", "apptainer"])
def test_a_container_has_its_caches_and_leaves_no_image_on_the_node(script, runtime, cluster, folder, tmp_path_factory):
    models, unmounted = tmp_path_factory.mktemp("cache") / "models", Path("/etc/os-release")
    write = "[Path(place, 'written-' + node).touch() for place in (Path.home(), os.environ['HF_HOME'])]"
    check = f"assert not Path('{unmounted}').exists(); {write}"
    variables = container_variables(runtime, folder)
    variables["MOUNTS"] += f",{tmp_path_factory.mktemp('kernels')}:/only-inside"
    variables["TRITON_CACHE_DIR"] = "/only-inside/triton"
    seen = finish_well(start(cluster, script, folder, AT_START=check, HF_HOME=str(models), **variables), folder)
    assert [node["IN_IMAGE"] for node in seen] == ["yes", "yes"] and unmounted.exists()
    assert not Path("/only-inside").exists(), "a cache inside one of MOUNTS is not made on the host"
    assert on_both_nodes(models, "written-{}") and on_both_nodes(Path(f"{folder}-home"), "written-{}")
    assert not [*folder.glob("enroot/*/*/*"), *folder.glob("apptainer/rootfs-*")]


@pytest.mark.parametrize("script", [RAY, pytest.param(TORCHRUN, marks=full)])
@pytest.mark.parametrize("node", ADDRESSES)
def test_a_failed_step_ends_the_job_without_a_requeue(script, node, cluster, folder):
    job = start(cluster, script, folder)
    (folder / "saved").touch()
    (folder / "status").write_text("2")
    (folder / "status").rename(folder / f"exit-{node}")
    assert f"The step on {node} ended with status 2" in job.finish("FAILED", 2 if node == "node1" else 1)


@full
def test_no_srun_is_left_waiting_for_a_dead_node(cluster, folder):
    job = start(cluster, TORCHRUN, folder)
    cluster.kill_node("node2")
    (folder / "status").write_text("1")
    (folder / "status").rename(folder / "exit-node1")
    job.wait_until(lambda: job.record()["JobState"] == "COMPLETING")
    cluster.wait_until(lambda: not cluster.job_processes(), 30, cluster.job_processes)


@full
@pytest.mark.parametrize("script", [RAY, TORCHRUN])
def test_slurm_takes_the_job_back_from_a_dead_node_that_the_run_does_not_notice(script, cluster, folder):
    job = start(cluster, script, folder)
    (folder / "saved").touch()
    cluster.kill_node("node2")
    cluster.run("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=dead")  # As after SlurmdTimeout.
    job.wait_until(lambda: job.record()["JobState"] == "PENDING")
    assert job.record()["Restarts"] == "1" and not cluster.job_processes()


@pytest.mark.parametrize(
    ("script", "runtime"),
    [(TORCHRUN, "apptainer"), pytest.param(TORCHRUN, "pyxis", marks=full), pytest.param(RAY, None, marks=full)],
)
def test_a_preempted_job_waits_for_the_slowest_save(script, runtime, cluster, folder):
    # The first node reads from its image, if it has one, after the other has ended.
    slow = "node == 'node1' and [time.sleep(3), 'IN_IMAGE' in os.environ and Path('/etc/environment').read_text()]"
    job = start(cluster, script, folder, AT_SAVE=slow, **container_variables(runtime, folder))
    cluster.preempt()
    job.wait_until(lambda: on_both_nodes(folder, "signalled-{}"))
    cluster.run("scancel", "--batch", "--signal=USR1", job.id)  # The end is now near, so Slurm may warn as well.
    (folder / "saved").touch()
    job.finish(restarts=1)
    assert all(int((folder / f"saved-{node}").read_text()) <= 2 for node in ADDRESSES), "a third ends torchrun's ranks"


@full
@pytest.mark.parametrize(("script", "signal"), [(RAY, "TERM"), (TORCHRUN, "USR1")])
def test_a_signal_to_the_script_saves_and_requeues(script, signal, cluster, folder):
    job = start(cluster, script, folder)
    (folder / "saved").touch()
    cluster.run("scancel", "--batch", f"--signal={signal}", job.id)
    job.finish(restarts=1)
    assert on_both_nodes(folder, "saved-{}")


@full
def test_a_job_that_is_preempted_while_it_starts_is_requeued(cluster, folder):
    deaf = "signal.signal(signal.SIGTERM, signal.SIG_DFL)"
    job = start(cluster, RAY, folder, AT_START=deaf)
    cluster.preempt()
    assert "queued again" in job.finish(restarts=1)


@pytest.mark.parametrize("script", [pytest.param(RAY, marks=full), TORCHRUN])
def test_a_cancelled_job_stays_cancelled(script, cluster, folder):
    job = start(cluster, script, folder)
    (folder / "saved").touch()
    cluster.run("scancel", job.id)
    job.wait_until(job.has_ended)
    assert (job.record()["JobState"], job.record()["Restarts"]) == ("CANCELLED", "0")


def test_a_time_limit_inside_the_warning_is_an_error_and_not_an_endless_requeue(cluster, folder):
    job = start(cluster, TORCHRUN, folder, options=["--time=10"])
    (folder / "saved").touch()
    cluster.run("scancel", "--batch", "--signal=USR1", job.id)  # As Slurm does at its next check.
    assert "Raise --time" in job.finish("FAILED", 2)
