"""The checks of a machine, and the limits that a run's processes get. Of a GPU, only its description is made up."""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.engines.sglang.environment import build_environment
from megarl.launch import devices
from megarl.launch.machine_checks import checks as site
from megarl.launch.machine_checks import resources as site_resources
from megarl.launch.machine_checks import software as site_software
from megarl.launch.machine_checks.checks import check_machine, prepare_process
from megarl.launch.machine_checks.findings import RunNeeds
from megarl.planning.hardware import Machine
from tests.support.commands import ROOT
from tests.support.ranks import make_config
from tests.support.sites import write_program, write_toolkit

GIB = 2**30
GPUS = Machine("", ("0", "1"), "H100", 80 * GIB, (9, 0), 2**41)
pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.fixture(autouse=True)
def variables(tmp_path, monkeypatch):
    """A machine on which nothing is wrong."""
    good = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "CUDA_HOME": str(write_toolkit(tmp_path / "cuda"))}
    monkeypatch.setattr(os, "environ", good)
    monkeypatch.setattr(site_resources, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(site_resources, "cgroup_task_limit", lambda: None)
    (tmp_path / "file").touch()  # Not even root can write below it.
    return good


@pytest.fixture
def check(tmp_path):
    def run(settings="", machine=GPUS, trains=True):
        changes = dict(pair.split("=") for pair in settings.split())
        config = make_config(tmp_path, {"model.path": tmp_path, "data.train": "d"} | changes)
        return check_machine(config, machine, trains)

    return run


def refusal(check, *arguments):
    with pytest.raises(UserError) as error:
        check(*arguments)
    assert f" on {socket.gethostname()}: " in str(error.value)
    return str(error.value)


def test_a_good_machine_passes_and_is_left_as_it_was(check, tmp_path):
    assert check() == check(machine=Machine()) == []
    assert {path.name for path in tmp_path.iterdir()} == {"cuda", "file", "empty.yaml"}


def test_a_refusal_can_be_turned_into_a_warning(check, variables, tmp_path):
    variables["CUDA_HOME"] = str(tmp_path / "missing")
    assert "cluster.site_checks=warn" in refusal(check)
    assert "nvcc is missing" in check("cluster.site_checks=warn")[0]


REPLAY, CPU, SEPARATE = ("rollout.replay=r", GPUS), ("", Machine()), ("cluster.colocate=false", GPUS)
CPU_SGLANG, EVALUATION = ("rollout.engine=sglang", Machine()), ("", GPUS, False)


@pytest.mark.parametrize(
    ("name", "value", "words", "unaffected"),
    [
        ("CUDA_HOME", "{}/nowhere", ["nowhere/bin/nvcc is missing", "Set CUDA_HOME"], [REPLAY, CPU_SGLANG]),
        ("CXX", "g++-0", ["g++-0 is not on PATH", "Install g++"], [REPLAY, CPU_SGLANG]),
        ("CXX", "false", ["does not compile C++20"], [REPLAY]),
        ("CC", "gcc-0", ["no gcc-0", "Triton"], [CPU_SGLANG]),
        ("PYTORCH_ALLOC_CONF", "backend:cudaMallocAsync", ["cudaMallocAsync", "colocate"], [SEPARATE, EVALUATION]),
        ("HOME", "{}/file", ["Set SGLANG_CACHE_DIR", "Set TRITON_CACHE_DIR"], [CPU]),
        ("SGLANG_CACHE_DIR", "{}/file/a", ["file/a cannot be written", "Set SGLANG_CACHE_DIR"], [REPLAY, CPU]),
        ("SGLANG_JIT_CACHE_DIR", "{}/file/a", ["Set SGLANG_JIT_CACHE_DIR"], [REPLAY]),
        ("FLASHINFER_WORKSPACE_BASE", "{}/file/a", ["Set FLASHINFER_WORKSPACE_BASE"], [REPLAY]),
        ("TRITON_HOME", "{}/file", ["file/.triton/cache", "Set TRITON_CACHE_DIR"], [EVALUATION, CPU_SGLANG]),
        ("TMPDIR", "{}/file/a", ["temp folder", "Set TMPDIR"], []),
    ],
)
def test_a_fault_stops_the_runs_that_it_affects(name, value, words, unaffected, check, variables, tmp_path):
    variables[name] = value.format(tmp_path)
    message = refusal(check)
    assert [word for word in words if word not in message] == [], message
    assert [check(*run) for run in unaffected] == [[]] * len(unaffected)


@pytest.mark.parametrize("where", ["CUDA_HOME", "CUDA_PATH", "PATH", "link", "nowhere"])
def test_the_toolkit_is_looked_for_as_sglang_and_deep_gemm_look(where, variables, tmp_path, sglang_source):
    home = variables.pop("CUDA_HOME")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").symlink_to(f"{home}/bin/nvcc")
    variables["PATH"] = {"PATH": f"{home}/bin", "link": f"{tmp_path}/bin"}.get(where, "/nowhere")
    variables |= {where: home} if where.startswith("CUDA") else {}
    ours = site_software.cuda_home()
    variables |= build_environment()
    text = sglang_source("../kernels/jit/utils/compile/toolchain.py").text
    scope = {"os": os, "shutil": shutil}
    exec(text[text.index("def cuda_home") :].partition("\n@")[0], scope)
    assert str(ours) == scope["cuda_home"]()
    deep_gemm = sglang_source("../../deep_gemm/cuda_helpers.py", "find_cuda_home").find_cuda_home
    deep_gemm.__globals__.update(scope, Path=Path)
    assert not ours.exists() or str(ours) == deep_gemm()


def test_a_toolkit_of_another_major_version_is_refused(check, variables, tmp_path):
    variables["CUDA_HOME"] = str(write_toolkit(tmp_path / "old", "12.8"))
    assert "is from CUDA 12.8, and torch is built for 13" in refusal(check)


def test_a_toolkit_passes_just_if_sglangs_link_line_works(check, variables, tmp_path, sglang_source):
    """A wrapper for nvcc in /usr/local/bin runs well, and has SGLang look for the libraries in /usr/local."""
    link_flags = sglang_source("../kernels/jit/utils/compile/toolchain.py", "base_link_flags").base_link_flags
    link_flags.__globals__.update(
        dict.fromkeys(("is_sail_runtime", "is_hip_runtime"), lambda: False),
        tvm_ffi_paths=lambda: ((), "/usr/lib", "m"),
        cuda_home=site_software.cuda_home,
    )

    def links():
        command = ["c++", "-x", "c++", os.devnull, *link_flags(with_device=True), "-o", tmp_path / "kernel.so"]
        return subprocess.run(command, env=variables, capture_output=True).returncode == 0

    assert links() and check() == []
    home = variables.pop("CUDA_HOME")
    write_program(tmp_path / "local/bin/nvcc", f'exec {home}/bin/nvcc "$@"')
    variables["PATH"] = f"{tmp_path}/local/bin:{variables['PATH']}"
    if links():
        pytest.skip("this machine's linker finds a CUDA runtime by itself")
    assert f"takes {tmp_path}/local for the toolkit" in refusal(check)
    variables["LIBRARY_PATH"] = f"{home}/lib64"
    assert links() and check() == []


def test_ninja_and_pythons_headers_are_needed(check, variables, tmp_path, monkeypatch):
    needs = RunNeeds(Config(), GPUS)
    monkeypatch.setattr(site_software.sysconfig, "get_path", lambda *_: str(tmp_path))
    assert "Python.h is missing" in refusal(check, *REPLAY)
    variables["PATH"] = str(tmp_path)
    assert not site_software.ninja(needs).fix, "it is beside Python"
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert site_software.ninja(needs).stops_run


def test_a_missing_cuda_runtime_stops_only_a_run_on_shared_gpus(check, monkeypatch, variables, tmp_path):
    variables["CUDA_HOME"] = str(write_toolkit(tmp_path / "future", "99.0"))
    monkeypatch.setattr(site_software, "torch_cuda_version", lambda: (99, 0))
    assert "libcudart.so.99 does not load" in refusal(check)
    assert check(*SEPARATE) == []


def test_the_drivers_version_is_compared_with_torchs(check, monkeypatch):
    assert devices.torch_cuda_version() == tuple(map(int, torch.version.cuda.split(".")))
    monkeypatch.setattr(site_software, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(site_software, "driver_cuda_version", lambda: (13, 0))
    assert check() == []
    monkeypatch.setattr(site_software, "driver_cuda_version", lambda: (12, 8))
    assert "runs CUDA 12.8, and torch is built for 13.0. Install a driver" in refusal(check, *REPLAY)


def test_gpus_that_torch_cannot_use_are_not_passed_over_in_silence(check, monkeypatch):
    for module in (site, site_software):
        monkeypatch.setattr(module, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(site_software, "torch_cuda_version", lambda: None)
    (warning,) = check("cluster.gpus_per_node=auto", Machine())
    assert "built for CPUs only" in warning and check(*CPU) == []


def test_transformer_engine_without_its_extension_stops_a_gpu_trainer(check, tmp_path, monkeypatch):
    (package := tmp_path / "packages/transformer_engine").mkdir(parents=True)
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.delitem(sys.modules, "transformer_engine", raising=False)
    assert "make install-te" in refusal(check, "", replace(GPUS, has_te=devices.describe_machine(0).has_te))
    assert check(*EVALUATION) == check(*CPU) == []
    (package / "transformer_engine_torch.abi3.so").touch()
    assert check("", replace(GPUS, has_te=devices.describe_machine(0).has_te)) == []


def test_a_read_only_hugging_face_cache_stops_only_a_download(check, tmp_path, monkeypatch):
    from huggingface_hub import constants

    for name in ("HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setattr(constants, name, str(tmp_path / "file/hub"))
    assert check(*CPU) == []
    assert "Set HF_HOME" in refusal(check, "model.path=org/model")
    assert "hub/datasets cannot be written" in refusal(check, "data.train=hf://org/data")
    (tmp_path / "hub/models--org--model").mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(site_resources, "_write_error", lambda path: "Read-only" if path.name == "hub" else None)
    assert check("model.path=org/model") == []


def test_dockers_default_shared_memory_stops_several_gpus(check, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    assert "only 64 MiB are free" in refusal(check)
    assert "--shm-size" in check("", replace(GPUS, gpus=("0",)))[0] and check(*CPU) == []


def test_low_limits_are_warned_of(check, tmp_path, monkeypatch):
    monkeypatch.setattr(site_resources, "physical_memory", lambda: 2**41)
    assert "allows 100 of 2048 GiB" in check("", replace(GPUS, host_bytes=100 * GIB))[0]
    monkeypatch.setattr(site_resources, "INFINIBAND", tmp_path)
    limits = {resource.RLIMIT_MEMLOCK: (2**16, 2**16), resource.RLIMIT_NOFILE: (1024, 2**19)}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind, (resource.RLIM_INFINITY,) * 2))
    assert check() == [] and "ulimit -l unlimited" in check("cluster.nodes=2")[0]
    monkeypatch.setattr(site_resources, "cgroup_task_limit", lambda: 512)
    assert "--pids-limit, to 2048" in check()[0]


def test_a_hard_limit_on_open_files_must_hold_a_rollouts_connections(check, monkeypatch):
    monkeypatch.setattr(site_resources, "open_file_limit", lambda: 1024)
    assert "ulimit -Hn" in check()[0] and check("rollout.concurrency=512") == []
    assert "to 1280, or lower rollout.concurrency" in refusal(check, "rollout.prompts=256")


@pytest.mark.parametrize(
    ("lines", "is_loopback"),
    [
        ("127.0.0.1 localhost\n127.0.1.1\tNAME.example NAME", True),
        ("::1 NAME", True),
        ("10.0.0.7 NAME\n127.0.0.1 localhost  # NAME\n#127.0.1.1 NAME\n\n127.0.0.2 NAME-2", False),
    ],
)
def test_a_host_name_on_loopback(lines, is_loopback, tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text(lines.replace("NAME", socket.gethostname()))
    monkeypatch.setattr(site_resources, "HOSTS_FILE", tmp_path / "hosts")
    assert ("cluster.interface" in site_resources.host_name(RunNeeds(Config(), GPUS)).fix) == is_loopback


NO_LIMIT = 9223372036854771712


@pytest.mark.parametrize("limit", [GIB, NO_LIMIT, None])
def test_a_machines_memory_is_what_its_cgroup_allows(limit, monkeypatch):
    monkeypatch.setattr(devices, "cgroup_memory_limit", lambda: limit)
    assert devices.describe_machine(0).host_bytes == (GIB if limit == GIB else devices.physical_memory())


@pytest.mark.parametrize(
    ("settings", "is_removed"),
    [({}, True), ({"cluster.colocate": False}, False), ({"rollout.replay": "r"}, False)],
)
def test_expandable_segments_go_from_every_node_of_a_run_on_shared_gpus(settings, is_removed, variables, tmp_path):
    """The second node has the option in its own environment, and the usual soft limit on open files."""
    variables["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    cluster = {"cluster.gpus_per_node": 8, "cluster.address": "auto"}
    notices = prepare_process(make_config(tmp_path, {"model.path": "m", "data.train": "d"} | cluster | settings))
    assert ["left out of PYTORCH_CUDA_ALLOC_CONF" in notice for notice in notices] == [True] * is_removed
    node = f"""
import json, os, pathlib, resource
from megarl.rollout.driver_env import DriverEnv
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4096))
DriverEnv(pathlib.Path.cwd(), [], {variables!r}).enter(pathlib.Path({str(tmp_path / "log")!r}), "127.0.0.1", ())
settings = [os.environ.get(name) for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")]
print(json.dumps([*settings, resource.getrlimit(resource.RLIMIT_NOFILE)[0]]))
"""
    own = "max_split_size_mb:64,expandable_segments:True"
    subprocess.run([sys.executable, "-c", node], cwd=ROOT, env={"PYTORCH_ALLOC_CONF": own}, check=True)
    expected = [None, "max_split_size_mb:64"] if is_removed else ["expandable_segments:True", own]
    assert json.loads((tmp_path / "log").read_text()) == [*expected, 4096]


def test_what_the_bare_trainer_imports_needs_no_other_library():
    hidden = dict.fromkeys(("psutil", "aiohttp", "ray", "typer", "sglang", "torch"))
    modules = "megarl.launch.devices, megarl.launch.machine_checks.checks, megarl.engines.sglang.server"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules.update({hidden}); import {modules}"], cwd=ROOT, check=True
    )
