"""A real Slurm cluster of two nodes, each a set of namespaces. A cable joins them, and nothing leads outside."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.support.commands import ROOT

ADDRESSES = {"node1": "10.213.0.1", "node2": "10.213.0.2"}
NODE_MEGABYTES, DEFAULT_MEGABYTES_PER_CPU = 12000, 50
USER_ID = 4242  # A user who is not root, and whom only the nodes know.
_PATH = f"{sys.prefix}/bin:{os.environ['PATH']}:/usr/sbin:/sbin"
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
_MEMORY_CGROUPS = Path("/sys/fs/cgroup/memory")

_SLURM_CONF = """
ClusterName=test
SlurmctldHost=node1({node1})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n/slurmd.log
SlurmdParameters=config_overrides
MailProg=/bin/true
MessageTimeout=60
ProctrackType=proctrack/linuxproc
TaskPlugin=task/{task_plugin}
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU={default_megabytes}
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=DEFAULT CPUs=2 RealMemory={node_megabytes} Gres=gpu:8
NodeName=node1 NodeAddr={node1}
NodeName=node2 NodeAddr={node2}
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1 GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# A node's first process. When the test closes its input or dies, it ends, and the kernel ends the node's others.
_INIT = """
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/passwd" /etc/passwd
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /run
ip link set lo up
echo ready
cat
"""
# Slurm's cgroups go below the test's own, so that whatever limits the test still holds for its jobs.
_ENTER_CGROUP = 'echo $$ > "$1/cgroup.procs"; shift; exec unshare --cgroup "$@"'
_MOUNT_CGROUP = f"umount {_MEMORY_CGROUPS}; mount -t cgroup -o memory cgroup {_MEMORY_CGROUPS}"


def write_program(folder, name, text):
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin" / name).write_text(text)
    (folder / "bin" / name).chmod(0o755)


class Cluster:
    def __init__(self, folder):
        self.folder, self._inits = folder, {}
        self._networks = []  # Held open, or a node that dies would take both ends of the cable with it.
        self._variables = {"PATH": _PATH, "PYTHONPATH": str(ROOT), "SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, node="node1", folder="/", variables=None, status=0):
        """Run a command on a node, and return its output."""
        environment = os.environ | self._variables | (variables or {})
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 400}
        result = subprocess.run(self._on(node, command, folder), env=environment, **options)
        assert status in (None, result.returncode), result.stdout
        return result.stdout

    def submit(self, script, folder, *arguments, options=(), **variables):
        """Submit a shipped script from `folder`, whose `bin` comes first on the path."""
        variables = {"PATH": f"{folder}/bin:{_PATH}", "MEGARL_HOME": str(ROOT)} | variables
        variables |= {"GLOO_SOCKET_IFNAME": "", "RANKS_PER_NODE": "1"}
        command = ["sbatch", "--parsable", *options, ROOT / "examples/slurm" / script, *arguments]
        return Job(self, self.run(*command, folder=folder, variables=variables).split()[-1], folder)

    def preempt(self):
        self.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    def kill_node(self, node):
        """End all its processes, Slurm's among them."""
        self._inits[node].stdin.close()
        self._inits[node].wait()

    def job_processes(self):
        """Return the command lines of the jobs' processes that are still running."""
        namespaces = [f"/proc/{init.pid}/ns/net" for init in self._inits.values() if init.poll() is None]
        namespaces, found = {Path(path).readlink() for path in namespaces}, []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() in namespaces and "SLURM_JOB_ID" in process.environ():
                    found.append(process.cmdline())
        return found

    def boot(self, node, own_address, cgroup):
        (self.folder / node / "spool").mkdir(parents=True)
        hosts = {"localhost": "127.0.0.1", **ADDRESSES, node: own_address}
        (self.folder / node / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
        user = f"user:x:{USER_ID}:1::{self.folder / node}:/bin/sh\n"
        (self.folder / node / "passwd").write_text(Path("/etc/passwd").read_text() + user)
        command = ["unshare", "--net", "--uts", "--mount-proc", "--pid", "--kill-child", "bash", "-ec"]
        command += [f"{_MOUNT_CGROUP if cgroup else ''}{_INIT}", "init", node, self.folder / node]
        if cgroup:
            command = ["sh", "-ec", _ENTER_CGROUP, "sh", cgroup, *command]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        init = self._inits[node] = subprocess.Popen(command, env=self._variables, text=True, **pipes)
        if (line := init.stdout.readline()) != "ready\n":
            pytest.skip(f"namespaces cannot be made here: {line}")
        self._networks.append(os.open(f"/proc/{init.pid}/ns/net", os.O_RDONLY))

    def start_slurm(self):
        first, second = (init.pid for init in self._inits.values())
        cable = f"ip link add fabric netns {first} type veth peer fabric netns {second}"
        subprocess.run(cable.split(), env=self._variables, check=True)
        for node, address in ADDRESSES.items():
            self.run("sh", "-ec", f"ip address add {address}/24 dev fabric; ip link set fabric up", node=node)
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        (self.folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
        self.run("munged", "--force", f"--socket={self.folder}/munge.socket", *files)
        self.run("slurmctld")
        for node in ADDRESSES:
            self.run("slurmd", node=node)
        self.wait_until(lambda: self.run("sinfo", "-hN", "-pnormal", "-o%t", status=None).split() == ["idle"] * 2, 120)

    def shut_down(self):
        for node, init in self._inits.items():
            self.kill_node(node)
            init.stdout.close()
        for network in self._networks:
            os.close(network)

    def wait_until(self, condition, seconds=600, describe=None):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, (describe or (self.folder / "slurmctld.log").read_text)()
            time.sleep(0.3)

    def _on(self, node, command, folder):
        (init,) = psutil.Process(self._inits[node].pid).children()
        return ["nsenter", "--all", f"--target={init.pid}", "env", f"--chdir={folder}", *map(str, command)]


class Job:
    def __init__(self, cluster, number, folder):
        self.cluster, self.id, self._log = cluster, number, folder / f"slurm-{number}.out"

    def output(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def record(self):
        return dict(re.findall(r"(\w+)=(\S*)", self.cluster.run("scontrol", "show", "job", self.id)))

    def update(self, setting):
        self.cluster.run("scontrol", "update", f"JobId={self.id}", setting)

    def has_ended(self):
        return self.record()["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")

    def wait_until(self, condition):
        self.cluster.wait_until(lambda: condition() or self.has_ended(), describe=self.output)
        assert condition(), self.output()

    def finish(self, state="COMPLETED", status=0, restarts=0):
        """Return the output, once the job has ended as given and has left no process."""
        self.wait_until(lambda: self.has_ended() or int(self.record()["Restarts"]) > restarts)
        record = self.record()
        found = record["JobState"], int(record["ExitCode"].split(":")[0]), int(record["Restarts"])
        assert found == (state, status, restarts), f"{found}\n{self.output()}"
        self.cluster.wait_until(lambda: not self.cluster.job_processes(), 30, self.cluster.job_processes)
        return self.output()


@contextlib.contextmanager
def slurm_cluster(names_on_loopback=True, constrain_memory=False):
    """By default each node's hosts file maps its own name to 127.0.1.1, as Debian's and Ubuntu's installers do."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"{missing[0]} is not installed; .ci/run installs slurm-wlm, munge and iproute2")
    if os.geteuid() != 0:
        pytest.skip("only root can run a Slurm cluster")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))  # Holds sockets.
        _write_configuration(folder, constrain_memory)
        cgroups = {
            node: stack.enter_context(_cgroup(f"{folder.name}-{node}")) for node in ADDRESSES if constrain_memory
        }
        cluster = Cluster(folder)
        stack.callback(cluster.shut_down)
        for node, address in ADDRESSES.items():
            cluster.boot(node, "127.0.1.1" if names_on_loopback else address, cgroups.get(node))
        cluster.start_slurm()
        yield cluster


def _write_configuration(folder, constrain_memory):
    sizes = {"node_megabytes": NODE_MEGABYTES, "default_megabytes": DEFAULT_MEGABYTES_PER_CPU}
    text = _SLURM_CONF.format(folder=folder, task_plugin="cgroup" if constrain_memory else "none", **ADDRESSES, **sizes)
    (folder / "slurm.conf").write_text(text)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\n")
    # Slurm hands out these files as GPUs, so the scripts' headers hold as they are.
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
    for number in range(8):
        (folder / f"gpu{number}").symlink_to("/dev/null")


@contextlib.contextmanager
def _cgroup(name):
    own = re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())
    if not own or not os.access(_MEMORY_CGROUPS / own[1], os.W_OK):
        pytest.skip("without systemd, Slurm limits memory only through a writable cgroup of version 1")
    cgroup = _MEMORY_CGROUPS / own[1] / name
    cgroup.mkdir()
    try:
        yield cgroup
    finally:
        for folder, _, _ in cgroup.walk(top_down=False):
            folder.rmdir()
