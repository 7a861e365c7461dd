"""The trainer on GPUs. This file needs only torch, transformers, megatron-core, OmegaConf and pytest.

The tests that take `device` also run on a CPU, which checks them, and that list, without a GPU.
tools/check_gpu.py runs them on a bare machine, and keeps the figures that they record.
"""

import importlib.util
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
import torch

from megarl.launch.devices import describe_machine
from megarl.launch.preflight import prepare_job
from megarl.models.blocks.gated_delta_net import GatedDeltaNet
from megarl.planning.hardware import FP8_RECIPES, fp8_recipes
from megarl.planning.memory import GIB, trainer_bytes
from megarl.platform.device import activate
from megarl.weight_sync.fp8 import quantize_blocks
from tests.support import fp8, oracle
from tests.support.equality import STEPS, assert_matches_oracle, replay_config
from tests.support.ranks import replay, run_ranks
from tests.support.routes import with_random_routes
from tests.support.tiny import read_jsonl

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
ALIGNED = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "dtype": torch.bfloat16}
FLOAT32 = {"model.dtype": "float32", "model.layers": "local", "model.linear_attention": "torch"}
OFFLOAD = {"train.offload_optimizer": True, "train.offload_reference": True, "algorithm.kl_coef": 0.3}
ONE_UPDATE = {"train.minibatch_rows": "null"}
CUBLAS_WORKSPACES = 2**27  # torch counts them, and the plan has them in its runtime.


@pytest.fixture(params=[pytest.param(1, id="gpu", marks=GPU), pytest.param(0, id="cpu", marks=pytest.mark.full)])
def device(request, monkeypatch):
    # Transformer Engine multiplies float32 in TF32, and the router uses it even among local layers.
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    return {"cluster.gpus_per_node": request.param}


def relative_error(ours, theirs):
    ours, theirs = (torch.cat([side[name].flatten() for name in theirs]) for side in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


def gradient_error(model, folder, settings, ranks=1, steps=STEPS[:1]):
    """Return the relative error of Adam's first moment after one update, against transformers in float32."""
    config = replay_config(folder, model, settings | ONE_UPDATE, steps)
    replay(config, ranks)
    expected, (line,) = oracle.train(config, steps), read_jsonl(folder / "run/metrics.jsonl")
    assert line["train/skipped"] == 0
    assert [line[name] for name in line if name == "critic/grad_norm"] == pytest.approx(expected.critic_norms, rel=0.05)
    return relative_error(oracle.saved_moments(folder / "run/checkpoints/step-000001"), expected.moments)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", OFFLOAD | {"algorithm.advantage": "gae"}),
        ("qwen3_moe", OFFLOAD | {"train.recompute": "full"}),
        ("qwen3_5_moe", {}),
        ("deepseek_v3", OFFLOAD),
    ],
    ids=["critic and offloading", "experts and recomputation", "linear attention", "latent attention"],
)
def test_float32_equals_the_oracle_across_a_resume(family, settings, device, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(family), device | FLOAT32 | settings)
    replay(replace(config, run=replace(config.run, steps=1)))
    assert any("resuming" in getattr(event, "text", "") for event in replay(config))
    assert_matches_oracle(config)


@pytest.mark.parametrize("settings", [{}, OFFLOAD], ids=["on the device", "offloaded"])
def test_a_checkpoint_written_in_the_background_holds_its_own_step(settings, device, tiny, tmp_path):
    config = replay_config(tmp_path, tiny("qwen3"), device | FLOAT32 | settings | {"run.save_every": 1})
    replay(config)
    moments = oracle.saved_moments(tmp_path / "run/checkpoints/step-000001")
    torch.testing.assert_close(moments, oracle.train(config, STEPS[:1]).moments, rtol=1e-4, atol=2e-7)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"model.layers": "local"}),
        ("qwen3", OFFLOAD | {"train.recompute": "full"}),
        ("qwen2", {"algorithm.advantage": "gae", "train.share_prefixes": False}),
        ("qwen3_moe", {}),
    ],
    ids=["local layers", "recomputation and offloading", "critic", "experts"],
)
def test_bfloat16_follows_float32(family, settings, device, tiny, tmp_path, record_property):
    # With every expert chosen, rounding cannot send a token to another one.
    model = tiny(family, **ALIGNED, **{"num_experts_per_tok": 4} if family == "qwen3_moe" else {})
    error = gradient_error(model, tmp_path, device | {"model.dtype": "bfloat16", "train.max_tokens": 40} | settings)
    record_property("gradient_error", error)
    assert error < 0.05


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3"])
def test_bfloat16_follows_float32_on_replayed_routes(family, device, tiny, tmp_path, record_property):
    """On a GPU this runs fla's kernel where it is installed, and FlashAttention on latent attention's padded values."""
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64} if family == "qwen3_5_moe" else {"v_head_dim": 16}
    model, kernel = tiny(family, dtype=torch.bfloat16, **sizes), "auto" if describe_machine().has_fla else "torch"
    settings = device | {"model.dtype": "bfloat16", "model.linear_attention": kernel, "train.routing_replay": True}
    error = gradient_error(model, tmp_path, settings, steps=with_random_routes(model, STEPS[:1]))
    record_property("gradient_error", error)
    assert error < 0.05


def fla_error(block):
    device = activate(on_gpu=True)
    from megarl.trainer.linear_attention_check import kernel_error

    return kernel_error(block, 1, device)


@pytest.mark.gpu
@pytest.mark.skipif(not (torch.cuda.is_available() and importlib.util.find_spec("fla")), reason="needs a GPU and fla")
def test_flas_kernel_follows_the_torch_form_at_qwen3_5s_sizes(record_property):
    (error,) = run_ranks(1, fla_error, GatedDeltaNet(16, 32, 128, 128, 4))
    record_property("error", error)
    assert error < 0.03


def test_bfloat16_resumes_with_its_master_weights(device, tiny, tmp_path, record_property):
    """At this learning rate an update is below bfloat16's rounding, so only the master weights hold it."""
    settings = device | {"model.dtype": "bfloat16", "optim.lr": 1e-5, "train.minibatch_rows": "null"}
    config = replay_config(tmp_path, tiny("qwen3", **ALIGNED), settings)
    replay(replace(config, run=replace(config.run, steps=1)))
    replay(config)
    start, expected = oracle.read_tensors(tiny("qwen3", **ALIGNED)), oracle.train(config, STEPS).weights
    ours = oracle.saved_moments(tmp_path / "run/checkpoints/step-000002", "param")
    moved = [{name: side[name].float() - start[name].float() for name in ours} for side in (ours, expected)]
    record_property("update_error", error := relative_error(*moved))
    assert error < 0.1


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        pytest.param("qwen3", 2, {"parallel.tp": 2}, marks=GPU, id="tp"),
        pytest.param("llama", 2, {"parallel.pp": 2, "algorithm.advantage": "gae"}, marks=GPU, id="pp"),
        pytest.param("qwen3_moe", 2, {"parallel.ep": 2, "parallel.cp": 2}, marks=GPU, id="ep cp"),
        pytest.param("qwen3_moe", 4, {"parallel.tp": 2, "parallel.pp": 2, "parallel.ep": 2}, marks=GPU, id="tp pp ep"),
        pytest.param("qwen2", 4, {"parallel.pp": 2, "parallel.vpp": 2}, marks=GPU, id="vpp dp"),
        pytest.param("qwen3_5_moe", 4, {"parallel.tp": 2, "parallel.cp": 2}, marks=GPU, id="linear attention"),
        pytest.param("deepseek_v3", 2, {"parallel.tp": 2, "parallel.ep": 2}, marks=GPU, id="latent attention"),
    ],
)
def test_every_layout_equals_the_oracle_over_nccl(family, ranks, settings, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    config = replay_config(tmp_path, tiny(family), {"cluster.gpus_per_node": ranks} | FLOAT32 | settings)
    replay(config, ranks)
    assert_matches_oracle(config)


def offload_and_push(config):
    """Return the trainer's bytes before and while it is offloaded, and the buckets that it then pushes."""
    job = prepare_job(config, ranks=1)
    device = activate(job.on_gpu)

    from megarl.models.megatron_model import initialize_groups
    from megarl.trainer.trainer import Trainer
    from megarl.weight_sync.exchange import LeadExchange

    initialize_groups(job.layout, timedelta(minutes=3))
    trainer = Trainer(replace(job, placement=replace(job.placement, is_shared=True)), device)
    model, optimizer = trainer.policy.model, trainer.policy.optimizer
    tensors = [*(parameter for _, parameter in model.parameters()), *optimizer.gradients, *optimizer.state_tensors()]

    def held():
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
        return torch.cuda.memory_allocated() if job.on_gpu else sum(storages.values())

    job.config.fp8.rollout, job.config.rollout.bucket_mb = True, 1 / 16
    buckets, before = LeadExchange(job, model), held()
    trainer.offload_state(), trainer.offload_weights()
    away = held()
    trainer.reload_weights()
    return before, away, [(specs, flat.cpu().numpy()) for specs, flat in buckets]


def test_offloading_frees_the_device_and_keeps_the_pushed_fp8_blocks(device, tiny, tmp_path):
    model = tiny("qwen3", **ALIGNED)
    config = replay_config(tmp_path, model, device | {"model.dtype": "bfloat16"})
    ((before, away, buckets),) = run_ranks(1, offload_and_push, config, on_gpu=config.cluster.gpus_per_node != 0)
    assert away < 0.01 * before
    expected = oracle.read_tensors(model)
    for name in [name for name in expected if name.endswith("_proj.weight")]:
        expected[name], expected[f"{name}_scale_inv"] = quantize_blocks(expected[name])
    for specs, flat in buckets:
        wanted = torch.cat([expected.pop(spec.name).flatten().view(torch.uint8) for spec in specs])
        np.testing.assert_array_equal(flat, wanted.numpy())
    assert not expected


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_measured_memory_is_within_the_plan(recompute, device, tiny, tmp_path, record_property):
    """A CPU has no such measurement, so its form checks the run and the plan's counted parts."""
    on_gpu = bool(device["cluster.gpus_per_node"])
    hidden, vocabulary, prompt, response = (1024, 32768, 256, 2048) if on_gpu else (32, 512, 8, 16)
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "head_dim": hidden // 8, "vocab_size": vocabulary}
    model = tiny("qwen3", **sizes, num_attention_heads=8, max_position_embeddings=4096)
    rng, rows = np.random.default_rng(0), []
    for group in range(3):
        ids = rng.integers(vocabulary, size=prompt + 4 * response).tolist()
        for n, output in enumerate(np.reshape(ids[prompt:], (4, -1)).tolist()):
            rows.append({"group": group, "prompt_ids": ids[:prompt], "output_ids": output, "reward": n})
    settings = {"train.recompute": recompute, "train.max_tokens": prompt + 4 * response, "train.minibatch_rows": "null"}
    settings |= {"rollout.samples": 4, "rollout.prompts": 3, "rollout.max_new_tokens": response}
    settings |= {"data.max_prompt_tokens": prompt, "model.dtype": "bfloat16", "model.layers": "local"}
    config = replay_config(tmp_path, model, device | settings | {"checkpoint.final": False}, [rows, rows])
    replay(config)
    job = prepare_job(config, ranks=1)
    parts = trainer_bytes(config, job.model.architecture, job.layout, 0, prompt + response)
    measured = round(read_jsonl(tmp_path / "run/metrics.jsonl")[1]["memory/peak_gib"] * GIB)
    record_property("planned_bytes", planned := sum(parts.values()))
    if on_gpu:
        record_property("peak_bytes", measured)
        assert measured - CUBLAS_WORKSPACES <= planned <= 1.25 * measured
    assert parts["weights"] == sum(tensor.nbytes for tensor in oracle.read_tensors(tmp_path / "run/hf").values())


@pytest.mark.parametrize("recipe", [pytest.param(recipe, marks=GPU) for recipe in FP8_RECIPES])
def test_fp8_gradients_differ_from_float32_by_rounding_alone(recipe, tiny, tmp_path, record_property):
    machine = describe_machine()
    if not machine.has_te or recipe not in fp8_recipes(machine.capability):
        pytest.skip(f"{recipe} is not available")
    settings = {"cluster.gpus_per_node": 1, "fp8.recipe": recipe, "algorithm.correction": "none"}
    config = replay_config(tmp_path, tiny("qwen3", **ALIGNED), settings | ONE_UPDATE, STEPS[:1])
    replay(config)
    ours, exact = (
        oracle.saved_moments(tmp_path / "run/checkpoints/step-000001"),
        oracle.train(config, STEPS[:1]).moments,
    )
    record_property("gradient_error", relative_error(ours, exact))
    emulated = fp8.emulated_gradients(config, STEPS[:1], fp8.E5M2 if recipe == "delayed" else fp8.E4M3)
    fp8.assert_only_fp8_rounding(ours, exact, emulated)


def test_the_fp8_check_accepts_other_rounding_and_catches_one_wrong_matrix(tiny, tmp_path):
    config = replay_config(tmp_path, tiny("qwen3", **ALIGNED), ONE_UPDATE, STEPS[:1])
    exact, name = oracle.train(config, STEPS[:1]).moments, "model.layers.1.mlp.down_proj.weight"
    emulated, other = (fp8.emulated_gradients(config, STEPS[:1], fp8.E4M3, per_row) for per_row in (False, True))
    fp8.assert_only_fp8_rounding(other, exact, emulated)
    unrelated = 0.4 * other[name].roll(1, dims=0)
    for wrong, message in [(0.8 * other[name], "scaled"), (other[name] + unrelated, "off"), (exact[name], "too exact")]:
        with pytest.raises(AssertionError, match=f"{name} is .*{message}"):
            fp8.assert_only_fp8_rounding(other | {name: wrong}, exact, emulated)


@pytest.mark.parametrize("kernel", [pytest.param(name, marks=GPU) for name in ("fa2", "fa4")])
def test_each_flash_kernel_follows_float32_at_a_real_head_size(kernel, tiny, tmp_path, record_property):
    if kernel == "fa4" and not (importlib.util.find_spec("flash_attn") and describe_machine().capability >= (9, 0)):
        pytest.skip("needs flash-attn-4, and compute capability 9.0")
    model = tiny("qwen3", **ALIGNED | {"head_dim": 128})
    error = gradient_error(model, tmp_path, {"cluster.gpus_per_node": 1, "model.attention": kernel})
    record_property("gradient_error", error)
    assert error < 0.05
