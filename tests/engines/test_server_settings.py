"""What a server on GPUs is started with, against the source of SGLang and of its memory saver."""

import copy
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megarl.checkpoint.model_folder import open_model
from megarl.config.load import load_config
from megarl.engines.interface import EngineSettings
from megarl.engines.sglang.allocator import ALLOCATOR_VARIABLES
from megarl.engines.sglang.environment import server_environment
from megarl.engines.sglang.flags import SHARED_MEMORY_FRACTION, server_flags
from megarl.launch.server_args import sglang_flags
from megarl.models.block_fp8 import server_quantization
from megarl.planning.server_sizing import TRAINER_LEFTOVER_MIB, server_load
from tests.support.commands import ROOT
from tests.support.ranks import make_config

MIB = 2**20
GPU_MIB = {"T4": 15360, "4090": 24564, "A100-40": 40960, "L40S": 46068, "H100": 81559, "H200": 143771, "B200": 183359}


@pytest.fixture
def settings(tiny, tmp_path):
    fixed = open_model(tiny(), ""), "bfloat16", ("0",), 1, 1024, 1024, False, 0, tmp_path / "log", (1, 2), 600, {}
    return EngineSettings(*fixed, is_shared=True, gpu_bytes=GPU_MIB["H100"] * MIB)


@pytest.fixture
def sglang_envs(sglang_source, monkeypatch):
    """Return SGLang's own `environ` module, as it reads the given variables."""

    def load(variables):
        monkeypatch.setattr(os, "environ", dict(variables))
        scope = {"__name__": __name__}
        exec(sglang_source("environ.py").text, scope)
        return SimpleNamespace(**scope)

    return load


@pytest.fixture
def sglang_budget(sglang_source, monkeypatch):
    """Return the decode batch and the memory fraction that SGLang's own code comes to, from flags and a GPU's size."""
    names = "generate_decode_cuda_graph_batch_sizes", "generate_prefill_cuda_graph_batch_sizes"
    graphs = sglang_source("arg_groups/cuda_graph_hook.py", *names, "generate_cpu_graph_batch_sizes")
    hook = sglang_source("arg_groups/memory_hook.py", "handle_gpu_memory_settings", "reserve_for_graph_mb")
    vision = SimpleNamespace(expand_multimodal_decode_graph_to_running_limit=lambda *_: None)
    monkeypatch.setitem(sys.modules, "sglang.srt.arg_groups.cuda_graph_hook", graphs)
    monkeypatch.setitem(sys.modules, "sglang.srt.arg_groups.model_overrides.qwen3_vl", vision)

    class Arguments(SimpleNamespace):
        def __getattr__(self, name):
            return None

    def resolve(flags, gpu_mib):
        for function in (hook.handle_gpu_memory_settings, graphs.generate_decode_cuda_graph_batch_sizes):
            function.__globals__.update(
                dict.fromkeys(("resolving_view", "resolved_view"), lambda arguments: arguments),
                use_mla_backend=lambda _: False,
                attn_dp_enabled_of=lambda arguments: (arguments.attn_dp_size or 1) > 1,
                **dict.fromkeys(("post_capture_kv_sizing_planned", "reserve_for_deepep_a2a_mb"), lambda _: 0),
                copy=copy,
                Backend=SimpleNamespace(DISABLED="disabled", BREAKABLE="breakable"),
                declare_resolution=lambda arguments, _, **values: vars(arguments).update(values),
                get_device_memory_capacity=lambda _: gpu_mib,
                get_platform=Arguments,
                model_config_of=lambda _: Arguments(),
            )
        decode = SimpleNamespace(max_bs=flags.get("cuda_graph_max_bs_decode"), bs=None, backend="full")
        phases = SimpleNamespace(decode=decode, prefill=SimpleNamespace(max_bs=None, bs=None, backend="breakable"))
        arguments = Arguments(**flags | {"model_path": "m", "pp_size": 1, "cuda_graph_config": phases})
        hook.handle_gpu_memory_settings(arguments)
        return arguments.cuda_graph_config.decode.max_bs, arguments.mem_fraction_static

    return resolve


def without(flags, *names):
    return {name: value for name, value in flags.items() if name not in names}


@pytest.mark.xdist_group("sglang flags")
def test_every_flag_and_variable_is_one_that_sglang_knows(settings, sglang_envs, monkeypatch):
    settings = replace(settings, tp=16, ep=16, attention_dp=4, addresses=("10.0.0.1", "10.0.0.2"))
    quantization = server_quantization(settings.model.architecture, None)
    assert set(server_flags(replace(settings, quantization=quantization))) <= sglang_flags().keys()
    monkeypatch.setattr(os, "environ", {"SGLANG_CACHE_DIR": "/cache"})
    variables = server_environment(settings)
    ours = [name for name in variables if name.startswith("SGLANG_") and name != "SGLANG_HOST_IP"]
    envs = sglang_envs(variables).envs
    assert len(ours) == 7 and [name for name in ours if not hasattr(envs, name)] == []


def test_deep_gemm_is_not_precompiled_unless_the_user_asks(settings, sglang_envs):
    def precompiles(variables):
        return sglang_envs(variables).envs.SGLANG_JIT_DEEPGEMM_PRECOMPILE.get()

    assert precompiles({}), "SGLang's own default"
    assert not precompiles(server_environment(settings))
    os.environ["SGLANG_JIT_DEEPGEMM_PRECOMPILE"] = "1"
    assert precompiles(server_environment(settings))


def test_one_variable_moves_all_of_a_servers_caches(settings, sglang_envs, sglang_source):
    kernels = sglang_source("../kernels/jit/utils/compile/cache.py", "cache_root").cache_root

    def caches(variables):
        module = sglang_envs(variables)
        kernels.__globals__.update(envs=module.envs, pathlib=SimpleNamespace(Path=Path))
        own = [module.envs.SGLANG_DG_CACHE_DIR.get(), module.envs.SGLANG_CUTE_AOT_CACHE_DIR.get(), kernels()]
        return [
            Path(folder).is_relative_to("/cache") for folder in [*own, *module.third_party_cache_defaults().values()]
        ]

    assert not all(caches({"SGLANG_CACHE_DIR": "/cache"})), "SGLang leaves its kernels in the home folder"
    assert all(caches(server_environment(settings)))


@pytest.mark.parametrize("name", ALLOCATOR_VARIABLES)
@pytest.mark.parametrize(
    ("value", "kept"),
    [
        ("expandable_segments:True", None),
        ("max_split_size_mb:512,expandable_segments:True", "max_split_size_mb:512"),
        ("expandable_segments: True, garbage_collection_threshold:0.8", "garbage_collection_threshold:0.8"),
        ("roundup_power2_divisions:[256:1,>:8],expandable_segments:True", "roundup_power2_divisions:[256:1,>:8]"),
        ("expandable_segments:False", "expandable_segments:False"),
    ],
)
def test_the_memory_saver_accepts_a_clusters_allocator_settings(name, value, kept, settings, monkeypatch):
    from torch_memory_saver.entrypoint import _sanity_checks

    monkeypatch.setattr(os, "environ", {name: value})
    assert server_environment(replace(settings, is_shared=False))[name] == value
    if name == "PYTORCH_CUDA_ALLOC_CONF" and "segments:True" in value:
        with pytest.raises(RuntimeError, match="expandable_segments is not supported"):
            _sanity_checks()
    monkeypatch.setattr(os, "environ", server_environment(settings))
    _sanity_checks()
    assert os.environ.get(name) == kept


@pytest.mark.skipif(not torch.version.cuda or not shutil.which("gcc"), reason="needs gcc and a CUDA build of torch")
def test_the_memory_saver_loads_on_a_machine_without_a_cuda_toolkit(settings, tmp_path, monkeypatch):
    from torch_memory_saver.utils import get_binary_path_from_package

    subprocess.run(["gcc", "-shared", "-x", "c", os.devnull, "-o", tmp_path / "libcuda.so.1"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    loader = next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/ld-linux" in line)
    saver = get_binary_path_from_package("torch_memory_saver_hook_mode_preload")
    command = [loader, "--inhibit-cache", "--preload", saver, shutil.which("true")]
    plain, ours = (subprocess.run(command, env=e, capture_output=True) for e in (None, server_environment(settings)))
    assert plain.returncode == 127 and b"libcudart.so" in plain.stderr
    assert (ours.returncode, ours.stderr) == (0, b"")


def test_a_server_finds_ninja_without_activation_and_the_users_tools_come_first(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    path = server_environment(settings)["PATH"]
    assert shutil.which("ninja", path=path) == f"{sysconfig.get_path('scripts')}/ninja"
    assert path.startswith(f"{tmp_path}:")


@pytest.mark.parametrize("gpu", GPU_MIB)
def test_graphs_cover_the_load_and_memory_is_left_for_sglang_and_the_trainer(gpu, settings, sglang_budget):
    size = GPU_MIB[gpu]
    cases = [(1, 4, 1024), (1, 320, 1024), (2, 1024, 1024), (4, 64, 1024), (8, 200, 1024), (1, 20, 20)]
    for tp, load, concurrency in cases:
        flags = server_flags(replace(settings, gpu_bytes=size * MIB, tp=tp, load=load, concurrency=concurrency))
        default, _ = sglang_budget(without(flags, "cuda_graph_max_bs_decode"), size)
        batch, own_fraction = sglang_budget(without(flags, "mem_fraction_static"), size)
        assert batch == max(default, min(load, 512))
        left = (own_fraction - flags["mem_fraction_static"]) * size
        assert left == pytest.approx(TRAINER_LEFTOVER_MIB, abs=0.001 * size), "both are rounded to thousandths"


@pytest.mark.parametrize(
    ("tp", "ranks", "concurrency", "batch"), [(16, 4, 1024, 256), (64, 16, 8192, 512), (8, 2, 9, 8)]
)
def test_graphs_and_memory_are_sized_for_one_attention_rank(tp, ranks, concurrency, batch, settings, sglang_budget):
    size = GPU_MIB["H100"]
    flags = server_flags(replace(settings, tp=tp, attention_dp=ranks, load=concurrency, concurrency=concurrency))
    largest, own_fraction = sglang_budget(without(flags, "mem_fraction_static"), size)
    assert largest == batch and flags["max_running_requests"] // ranks * ranks >= concurrency
    left = (own_fraction - flags["mem_fraction_static"]) * size
    assert left == pytest.approx(TRAINER_LEFTOVER_MIB, abs=0.001 * size)


def test_the_users_flags_win_and_are_budgeted_for(settings, sglang_budget):
    chosen = {"--cuda-graph-max-bs-decode": 1024, "chunked_prefill_size": 2048}
    flags = server_flags(replace(settings, server_args=chosen))
    batch, own_fraction = sglang_budget(without(flags, "mem_fraction_static"), GPU_MIB["H100"])
    assert batch == 1024 and own_fraction - flags["mem_fraction_static"] == pytest.approx(0.038, abs=0.001)
    assert server_flags(replace(settings, server_args={"mem_fraction_static": 0.5}))["mem_fraction_static"] == 0.5
    assert "mem_fraction_static" not in server_flags(replace(settings, is_shared=False))
    fraction = server_flags(replace(settings, load=512))["mem_fraction_static"]
    assert 0 <= fraction - SHARED_MEMORY_FRACTION < 0.01


def test_the_fraction_is_valid_for_unusual_flags_and_a_very_small_gpu(settings, sglang_budget):
    flags = server_flags(replace(settings, server_args={"chunked_prefill_size": -1}))
    _, own_fraction = sglang_budget(without(flags, "mem_fraction_static") | {"max_prefill_tokens": 16384}, 81559)
    assert 0.6 < flags["mem_fraction_static"] < own_fraction - 0.037
    words = dict.fromkeys(("chunked_prefill_size", "cuda_graph_max_bs_decode", "max_running_requests"), "many")
    assert words.items() <= server_flags(replace(settings, server_args=words)).items()
    assert server_flags(replace(settings, gpu_bytes=6144 * MIB))["mem_fraction_static"] > 0


@pytest.mark.parametrize(("recipe", "load"), [("acpo_offpolicy", 320), ("rise_qwen3_8b", 1024)])
def test_the_load_of_the_recipes(recipe, load):
    assert server_load(load_config(ROOT / f"conf/{recipe}.yaml", []), servers=8, concurrency=1024) == load


@pytest.mark.parametrize(
    ("changes", "trains", "load"),
    [
        ({}, True, 48),
        ({"rollout.max_staleness": 2}, True, 144),
        ({"rollout.environment": "agent", "agent.concurrency": 10}, True, 10),
        ({}, False, 200),
    ],
)
def test_the_load_is_that_of_the_busiest_server(changes, trains, load, tmp_path):
    config = make_config(tmp_path, {"model.path": "m", "data.train": "d", "rollout.prompts": 21} | changes)
    assert server_load(config, 4, 200, trains) == load


def test_a_server_for_experts_reports_its_routes_and_keeps_precisions_apart(settings, tiny):
    model = open_model(tiny("deepseek_v3"), "")
    own = {"json_model_override_args": '{"rope_theta": 5}'}
    base = replace(settings, model=model, returns_routes=True, server_args=own)
    quantization = server_quantization(model.architecture, ["shared_experts"])
    plain, other = server_flags(base), server_flags(replace(base, capability=(10, 0), quantization=quantization))
    assert plain["enable_return_routed_experts"] and other.keys() <= sglang_flags().keys()
    assert plain["json_model_override_args"].items() >= {"rope_theta": 5, "scoring_func": "sigmoid"}.items()
    assert {name: other[name] for name in other.keys() - plain.keys()} == {
        "quantization": "fp8",
        "disable_shared_experts_fusion": True,
        "moe_runner_backend": "triton",
    }
