"""All of the GPU path that needs no GPU: attention's indices, FP8's checks and blocks, and placement."""

import json
import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from megarl.config.schema import ParallelConfig
from megarl.core.errors import RunError, UserError
from megarl.models.attention.tree import QueryRun
from megarl.models.attention.varlen import check_varlen_attention, plan_runs, varlen_attention
from megarl.models.block_fp8 import FP32_SCALES, quantized_names, server_quantization
from megarl.models.families import read_architecture
from megarl.models.weight_table import hf_shapes
from megarl.planning.fit import check_memory
from megarl.planning.fp8 import check_fp8_rollout, choose_block_scales, grid_mismatch
from megarl.planning.hardware import FP8_RECIPES, Machine, choose_kernels
from megarl.planning.layout import plan_layout
from megarl.planning.placement import DeviceSlot, count_ranks, place
from megarl.trainer.batching.tree import build_tree
from megarl.weight_sync.buckets import flat_buckets
from megarl.weight_sync.fp8 import quantize_blocks
from tests.support.commands import megarl
from tests.support.equality import STEPS, assert_matches_oracle, replay_config
from tests.support.kernels import stand_in_for_the_kernel, use_kernels
from tests.support.ranks import make_config, replay
from tests.support.tiny import write_jsonl

CPU = torch.device("cpu")
H100 = Machine("", tuple("01234567"), "H100", 79 * 2**30, (9, 0), 2**41, has_te=True)
DENSE = {
    "model_type": "qwen3", "vocab_size": 1000, "hidden_size": 512, "intermediate_size": 768, "num_hidden_layers": 12,
    "num_attention_heads": 8, "num_key_value_heads": 2,
}  # fmt: skip
MODEL = read_architecture(DENSE, "")
MOE = read_architecture(DENSE | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 256}, "")


@pytest.fixture
def configure(tmp_path):
    return lambda text="": make_config(
        tmp_path, {"model.path": "m", "data.train": "d"} | dict(pair.split("=") for pair in text.split())
    )


@pytest.mark.parametrize("share", [True, False])
def test_the_kernels_runs_equal_a_dense_mask(share, monkeypatch):
    stand_in_for_the_kernel(monkeypatch.setattr)
    tree = build_tree([np.array(row["prompt_ids"] + row["output_ids"]) for row in STEPS[0]], share, multiple=16)
    size, visible = len(tree.tokens), torch.zeros(len(tree.tokens), len(tree.tokens), dtype=torch.bool)
    for path in [*tree.paths, np.arange(tree.size, size)]:
        for n, token in enumerate(path):
            visible[token, path[: n + 1]] = True
    runs = plan_runs([QueryRun(s.start, s.length, s.path) for s in tree.segments], size, CPU)
    inputs = [torch.randn(size, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    dense = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in inputs), visible, enable_gqa=True
    )
    ours, grad = varlen_attention(*inputs, runs), torch.randn(size, 4, 8)
    torch.testing.assert_close(ours, dense.transpose(0, 1))
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, grad) for x in (ours, dense.transpose(0, 1))))
    assert (runs.keys is None) == (not share)


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("qwen3", 2, {"parallel.cp": 2, "train.recompute": "full"}),
        ("qwen3_moe", 2, {"parallel.ep": 2, "train.max_tokens": 12, "train.minibatch_rows": 16}),
        pytest.param("llama", 4, {"parallel.pp": 2, "parallel.vpp": 2, "train.max_tokens": 20}, marks=pytest.mark.full),
        pytest.param("qwen2", 4, {"parallel.tp": 2, "algorithm.advantage": "gae"}, marks=pytest.mark.full),
    ],
)
def test_a_gpus_attention_and_overlap_give_the_oracles_update(family, ranks, settings, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(family), settings | {"parallel.overlap": True})
    replay(config, ranks, partial(use_kernels, {"varlen_attention": True}))
    assert_matches_oracle(config)


def test_the_self_check_catches_a_top_left_mask(monkeypatch):
    stand_in_for_the_kernel(monkeypatch.setattr)
    check_varlen_attention(MODEL, CPU)
    stand_in_for_the_kernel(monkeypatch.setattr, bottom_right=False)
    with pytest.raises(RunError, match="off SDPA"):
        check_varlen_attention(MODEL, CPU)


def test_the_real_kernel_call_runs_on_the_meta_device():
    meta = torch.device("meta")
    runs = plan_runs([QueryRun(0, 5, np.arange(5)), QueryRun(5, 3, np.r_[:2, 5:8])], 8, meta)
    inputs = [torch.empty(8, n, 64, dtype=torch.bfloat16, device=meta, requires_grad=True) for n in (4, 2, 2)]
    output = varlen_attention(*inputs, runs)
    assert [x.shape for x in (output, *torch.autograd.grad(output.sum(), inputs))] == [
        x.shape for x in inputs[:1] + inputs
    ]


@pytest.mark.parametrize(
    ("settings", "machine", "message"),
    [
        ("fp8.recipe=delayed", Machine(has_te=True), "needs a GPU"),
        ("model.layers=te", replace(H100, has_te=False), "not installed"),
        ("fp8.recipe=tensorwise", replace(H100, has_te=False), "make install-te"),
        ("fp8.recipe=delayed", replace(H100, capability=(8, 0)), "It has no FP8"),
        ("fp8.recipe=blockwise", replace(H100, capability=(8, 9)), "It has delayed, tensorwise"),
        ("fp8.recipe=mxfp8", H100, "It has delayed, tensorwise, blockwise"),
        ("fp8.recipe=mxfp8", replace(H100, capability=(12, 0)), "does not run"),
        ("fp8.recipe=blockwise model.layers=local", H100, "model.layers=auto"),
        ("fp8.recipe=blockwise model.dtype=float32", H100, "bfloat16"),
        ("fp8.recipe=blockwise fp8.first_layers_bf16=12", H100, "leave none"),
        ("fp8.recipe=blockwise parallel.tp=32", H100, "one is 24"),
        ("fp8.recipe=delayed fp8.last_layers_bf16=1", H100, "other than delayed"),
        ("model.attention=varlen", Machine(), "needs bfloat16 on a GPU"),
        ("model.attention=fa4", replace(H100, capability=(8, 0)), "capability 9.0 or more"),
    ],
)
def test_what_the_hardware_cannot_honour_is_refused(settings, machine, message, configure):
    with pytest.raises(UserError, match=message):
        choose_kernels(configure(settings), machine, MODEL)


def test_a_gpu_without_te_trains_on_the_local_layers(configure):
    chosen = [
        str(choose_kernels(configure(), m, MODEL)) for m in (H100, replace(H100, has_te=False), Machine(has_te=True))
    ]
    assert chosen == ["TE layers, varlen attention", "local layers, varlen attention", "local layers, SDPA"]


def test_gradient_accumulation_is_fused_by_te_or_by_apex(configure):
    machines = [replace(H100, has_te=te, has_apex=apex) for te, apex in ((True, False), (False, True), (False, False))]
    assert [choose_kernels(configure(), m, MODEL).fused_accumulation for m in machines] == [True, True, False]
    assert not choose_kernels(configure("model.layers=local"), H100, MODEL).fused_accumulation


def test_delayed_scaling_keeps_gradients_in_e5m2_unless_told_otherwise(configure):
    settings = ["fp8.recipe=delayed", "fp8.recipe=delayed fp8.format=e4m3", "fp8.recipe=blockwise"]
    assert [choose_kernels(configure(text), H100, MODEL).fp8_format for text in settings] == ["hybrid", "e4m3", "e4m3"]


@pytest.mark.parametrize(
    ("capability", "exported", "value"), [((9, 0), None, "1"), ((9, 0), "0", "0"), ((10, 0), None, None)]
)
def test_the_push_follows_the_scales_that_te_is_told_to_use(capability, exported, value, configure):
    with mock.patch.dict(os.environ, {FP32_SCALES: exported} if exported else {}):
        choose_block_scales(configure("fp8.recipe=blockwise"), replace(H100, capability=capability))
        assert os.environ.get(FP32_SCALES) == value
        scale = quantize_blocks(torch.full((128, 128), 3.0))[1].item()
    assert scale == pytest.approx(1 / 128 if exported else 3 / 448)


@pytest.mark.parametrize(
    ("settings", "head_dim", "message"),
    [
        ("", 128, None),
        ("fp8.first_layers_bf16=1 fp8.rollout_skip=[model.layers.0]", 128, None),
        ("fp8.recipe=tensorwise", 128, "Use blockwise"),
        ("fp8.last_layers_bf16=1", 128, "model.layers.11.mlp.down_proj.weight is in FP8 on one side only"),
        ("", 64, "several heads of 64"),
        ("parallel.tp=4", 128, "shard of 192"),
    ],
)
def test_settings_that_part_the_two_fp8_grids_are_named(settings, head_dim, message, configure):
    config = configure(f"fp8.recipe=blockwise fp8.rollout=true {settings}")
    found = grid_mismatch(config, read_architecture(DENSE | {"head_dim": head_dim}, ""))
    assert message in found if message else found is None


@pytest.mark.parametrize(("recipe", "multiple"), list(zip(FP8_RECIPES, (16, 16, 128, 32), strict=True)))
def test_every_shard_of_a_packed_batch_is_aligned(recipe, multiple):
    rng = np.random.default_rng(0)
    for tp, cp in ((1, 1), (2, 1), (1, 3), (4, 2)):
        layout = plan_layout(ParallelConfig(tp=tp, cp=cp), MODEL, tp * cp, True, recipe)
        for count in range(12):
            rows = [rng.integers(3, size=rng.integers(1, 300)) for _ in range(count)]
            size = len(build_tree(rows, True, layout.token_multiple).tokens)
            assert size and size % (tp * cp * multiple) == size % (2 * cp) == 0


def test_a_block_of_zeros_stays_finite_and_restores_to_zero():
    weight = torch.randn(256, 300).bfloat16()
    weight[:128, 128:256] = 0
    values, scales = quantize_blocks(weight)
    restored = values.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :300]
    assert scales.shape == (2, 3) and (scales > 0).all() and not restored[:128, 128:256].any()
    torch.testing.assert_close(restored, weight.float(), rtol=1 / 16, atol=1e-4)


@pytest.mark.parametrize(("model", "skip"), [(MODEL, "model.layers.1,down_proj"), (MOE, "self_attn,layers.10.mlp")])
def test_one_skip_list_drives_the_sender_and_sglangs_own_rule(model, skip, configure, sglang_source):
    config = configure(f"fp8.rollout=true fp8.rollout_skip=[{skip}]")
    check_fp8_rollout(config, H100, model)
    names, shapes = quantized_names(model, config.fp8.rollout_skip), hf_shapes(model)
    tensors = ((name, torch.empty(shape, dtype=torch.bfloat16, device="meta")) for name, shape in shapes.items())
    sent = {spec.name: spec for specs, _ in flat_buckets(tensors, names, 2**22) for spec in specs}
    ignored = server_quantization(model, config.fp8.rollout_skip)["ignored_layers"]
    rules = sglang_source(
        "layers/quantization/utils.py", "is_layer_skipped", "_module_path_match", "_FALLBACK_FUSED_SHARDS"
    )
    for name in (name for name in shapes if len(shapes[name]) == 2 and "embed" not in name):
        module = name.removesuffix(".weight").split(".experts.")[0] + ".experts" * (".experts." in name)
        for part, fused in (
            ("q_proj", "qkv_proj"),
            ("k_proj", "qkv_proj"),
            ("v_proj", "qkv_proj"),
            (".up_proj", ".gate_up_proj"),
        ):
            module = module if module.endswith(fused) else module.replace(part, fused)
        is_quantized = not rules.is_layer_skipped(module, ignored)
        assert (sent[name].dtype == "float8_e4m3fn") == (f"{name}_scale_inv" in sent) == is_quantized, name
    assert 0 < len(names) < len(quantized_names(model, None))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("rollout.tp=4", "down_proj.weight is 192 wide.*add mlp"),
        ("fp8.rollout_skip=[k_proj]", "which SGLang fuses"),
        ("fp8.rollout_skip=[layer.0]", "no projection is in layer.0"),
    ],
)
def test_unaligned_shards_and_half_skipped_layers_are_refused(settings, message, configure):
    with pytest.raises(UserError, match=message):
        check_fp8_rollout(configure(f"fp8.rollout=true {settings}"), H100, MODEL)


@pytest.mark.parametrize(
    ("settings", "started", "ranks", "servers"),
    [
        ("", None, 8, [(0, n) for n in range(8)]),
        ("rollout.tp=4 cluster.nodes=2", None, 16, [(0, 0), (0, 4), (1, 0), (1, 4)]),
        ("rollout.tp=2", 4, 4, [(0, 0), (0, 2)]),
        ("cluster.colocate=false rollout.servers=3", None, 5, [(0, 5), (0, 6), (0, 7)]),
        ("cluster.colocate=false cluster.nodes=2 rollout.tp=4", None, 8, [(1, 0), (1, 4)]),
        ("cluster.colocate=false cluster.nodes=2 rollout.tp=2", 12, 12, [(0, 6), (1, 6)]),
    ],
)
def test_placement(settings, started, ranks, servers, configure):
    config = configure(settings)
    placement = place(config, 8, started or count_ranks(config, 8), spread=bool(started))
    assert (len(set(placement.ranks)), placement.servers) == (ranks, tuple(DeviceSlot(*seat) for seat in servers))
    if placement.is_shared:
        assert [r for n in range(len(servers)) for r in placement.ranks_beside(n)] == list(range(ranks))
    else:
        assert not set(placement.ranks) & set(placement.servers)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("cluster.colocate=false", "do not fit beside 8"),
        ("rollout.max_staleness=1", "cluster.colocate=false"),
        ("rollout.push=broadcast", "cannot work"),
        ("rollout.tp=16", "do not fit on the devices"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(settings, message, configure):
    with pytest.raises(UserError, match=message):
        place(configure(settings), 8, 8, spread=True)


def test_state_that_fits_neither_the_gpu_nor_the_host_is_refused(configure):
    model, config = read_architecture(DENSE | {"hidden_size": 2**14, "num_hidden_layers": 400}, ""), configure()
    with pytest.raises(UserError, match="megarl plan"):
        check_memory(config, model, plan_layout(ParallelConfig(), model, 1, True), H100, 1)
    arguments = model, plan_layout(ParallelConfig(pp=8), model, 64, True), replace(H100, host_bytes=2**38), 8
    with pytest.raises(UserError, match="Set it to fixed_layout"):
        check_memory(config, *arguments)
    check_memory(configure("checkpoint.optimizer_format=fixed_layout"), *arguments)


def test_doctor():
    lines = dict(line.split("  ", 1) for line in megarl("doctor").splitlines())
    assert lines["torch"].strip() == torch.__version__.split("+")[0] and {"GPUs", "FP8 recipes", "apex"} < lines.keys()


@pytest.mark.parametrize("family", ["qwen2", pytest.param("qwen3_moe", marks=pytest.mark.full)])
def test_quantize_writes_what_sglangs_loader_reads(family, tiny, tmp_path, sglang_source):
    from tests.support.oracle import read_tensors

    data = write_jsonl(tmp_path / "p.jsonl", [{"prompt": f"Question {n}"} for n in range(9)])
    output = megarl("quantize", tiny(family), tmp_path / "out", "--data", data, "--new-tokens=8", "--json")
    result = json.loads(output.splitlines()[-1])
    assert result["bytes"] < result["bytes_before"] / 2 and 0 < result["logprob_shift"]["mean"] < 0.1
    written = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    loader = sglang_source("layers/quantization/modelopt_quant.py", "ModelOptFp8Config.from_config")
    read = loader.from_config(SimpleNamespace, written)
    assert written["quant_method"] == "modelopt" and "lm_head" in read.exclude_modules
    method = sglang_source("layers/quantization/modelopt_quant.py").text
    assert 'for scale_name in ["weight_scale", "input_scale"]' in method
    before, after = read_tensors(tiny(family)), read_tensors(tmp_path / "out")
    modules = [name.removesuffix("weight") for name in before if name.endswith("_proj.weight")]
    assert set(after) == set(before) | {f"{module}{kind}_scale" for module in modules for kind in ("weight", "input")}
    for module in modules:
        assert after[f"{module}weight"].dtype == torch.float8_e4m3fn and after[f"{module}input_scale"] > 0
        restored = after[f"{module}weight"].float() * after[f"{module}weight_scale"]
        torch.testing.assert_close(restored, before[f"{module}weight"], rtol=0.075, atol=1e-4)
