"""`megarl doctor`, and the checks of the machine that `train` and `eval` make themselves."""

import socket

import pytest
import torch

from megarl.engines.ports import free_ports
from tests.support.commands import Command, megarl, write_live_config
from tests.support.sites import write_library, write_toolkit

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine without a GPU")


def with_devices(lines):
    """The command on a machine that has a GPU driver, and torch as `lines` leave it."""
    return (
        "-c",
        "import sys, types; from unittest.mock import Mock; from megarl.launch import devices\n"
        "devices.has_gpu_driver = lambda: True; devices.torch_cuda_version = lambda: (13, 0)\n"
        "cuda = Mock(device_count=lambda: 1); sys.modules['torch'] = types.SimpleNamespace(cuda=cuda)\n"
        "first = types.SimpleNamespace(name='H100', total_memory=2**30, major=9, minor=0)\n"
        "cuda.get_device_properties.return_value = first\n"
        f"{lines}\nfrom megarl.cli.main import main; main()",
    )


def driver(folder, version):
    write_library(
        folder / "libcuda.so.1", f"int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}"
    )
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_HOME": str(write_toolkit(folder / "cuda"))}


def lines_of(output):
    return {line[:20].strip(): line[20:] for line in output.splitlines()}


@without_gpu
def test_without_a_gpu_only_what_a_cpu_run_needs_can_fail(tmp_path):
    (tmp_path / "file").touch()
    broken = {"CUDA_HOME": str(tmp_path), "SGLANG_CACHE_DIR": f"{tmp_path}/file/a", "HF_HOME": f"{tmp_path}/file/b"}
    lines = lines_of(megarl("doctor", environment=broken | {"HF_HUB_CACHE": f"{tmp_path}/file/c"}))
    assert lines["CUDA toolkit"].startswith("note: ") and "Set CUDA_HOME" in lines["CUDA toolkit"]
    assert lines["SGLang cache"].startswith("note: ") and lines["Hugging Face cache"].startswith("warning: ")
    output = megarl("doctor", "--run", environment=broken, status=1)
    assert output.endswith("the fix: SGLang cache.\n") and "trial" not in lines_of(output)


def test_on_a_gpu_each_problem_is_shown_with_its_fix(tmp_path):
    good = driver(tmp_path, 13010) | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    lines = lines_of(megarl("doctor", program=with_devices(""), environment=good))
    assert lines["GPU driver"] == "runs CUDA 13.1, and torch is built for 13.0"
    assert lines["allocator"].startswith("warning: ") and lines["GPUs"].startswith("1 x H100")
    output = megarl("doctor", program=with_devices(""), environment=good | {"CUDA_HOME": "/no", "CXX": "no"}, status=1)
    assert lines_of(output)["CUDA toolkit"].startswith("problem: ") and output.endswith("CUDA toolkit, C++ compiler.\n")


def test_a_driver_that_is_too_old_is_named_without_a_traceback(tiny, tmp_path):
    fault = "cuda.get_device_properties.side_effect = RuntimeError('The NVIDIA driver is too old. Please update')"
    options = {"program": with_devices(fault), "environment": driver(tmp_path, 12040)}
    assert "problem: runs CUDA 12.4" in lines_of(megarl("doctor", status=1, **options))["GPU driver"]
    output = megarl("train", write_live_config(tmp_path, tiny()), "cluster.gpus_per_node=auto", status=2, **options)
    assert output.count("\n") == 1 and "is too old. Install a driver for CUDA 13" in output


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_run_checks_its_machine_before_anything_starts(command, tiny, tmp_path):
    settings = "cluster.gpus_per_node=auto", f"data.eval={tmp_path}/train.jsonl"
    broken = driver(tmp_path, 13000) | {"CUDA_HOME": "/no", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    conf = write_live_config(tmp_path, tiny())
    *notices, error, _how_to_overrule = megarl(
        command, conf, *settings, program=with_devices(""), environment=broken, status=2
    ).splitlines()
    assert error.startswith(f"error: CUDA toolkit on {socket.gethostname()}: /no/bin/nvcc is missing")
    assert ["left out of PYTORCH_ALLOC_CONF" in notice for notice in notices] == [True] * (command == "train")
    assert not (tmp_path / "run").exists()


@pytest.mark.full
def test_torchrun_checks_its_node_and_says_so_once(tiny, tmp_path):
    conf, cache = write_live_config(tmp_path, tiny()), {"SGLANG_CACHE_DIR": f"{tmp_path}/conf.yaml/cache"}
    output = megarl("train", conf, "rollout.engine=sglang", torchrun=2, environment=cache, status=1)
    assert output.count(f"SGLang cache on {socket.gethostname()}") == 1 and "exitcode  : 2" in output


@pytest.mark.full
def test_a_ray_node_is_checked_under_its_own_variables_and_the_launchers(tiny, tmp_path):
    conf, (port,) = write_live_config(tmp_path, tiny()), free_ports(1)
    on_loopback = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a" * 64, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    own = on_loopback | {"SGLANG_CACHE_DIR": f"{conf}/cache"}

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    # The mistake in parallel.tp is found after the nodes' checks, and ends a run that passes them.
    run = "train", conf, "rollout.engine=sglang", f"cluster.address=127.0.0.1:{port}", "parallel.tp=3"
    with Command("node", f"127.0.0.1:{port}", "--head", environment=own) as node:
        node.wait_until(is_listening)
        assert f"SGLang cache on {socket.gethostname()}" in megarl(*run, environment=on_loopback, status=2)
        assert "parallel.tp=3" in megarl(*run, environment=on_loopback | {"SGLANG_CACHE_DIR": str(tmp_path)}, status=2)


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_run_raises_its_limit_on_open_files(command, tiny, tmp_path):
    reward = "import resource\nraise ValueError(resource.getrlimit(resource.RLIMIT_NOFILE))"
    limited = (
        "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (256, 2000)); from megarl.cli.main import main; main()"
    )
    conf, held_out = write_live_config(tmp_path, tiny(), reward), f"data.eval={tmp_path}/train.jsonl"
    assert "(2000, 2000)" in megarl(command, conf, held_out, program=("-c", limited), status=2)


def test_doctor_lists_the_versions_and_the_gpu_features():
    lines = dict(line.split("  ", 1) for line in megarl("doctor").splitlines())
    assert lines["torch"].strip() == torch.__version__.split("+")[0] and {"GPUs", "FP8 recipes", "apex"} < lines.keys()
