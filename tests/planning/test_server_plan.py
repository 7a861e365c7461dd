"""The servers in `megarl plan`: their weights, their KV cache, and the advice where they do not fit."""

import pytest

from megarl.checkpoint.model_folder import open_architecture
from megarl.core.errors import UserError
from megarl.models.weight_table import count_parameters
from megarl.planning.fit import check_servers
from megarl.planning.plan import planned_machine
from megarl.planning.server_layout import ServerLayout
from megarl.planning.server_plan import fitting_servers, plan_servers
from megarl.planning.server_weights import server_weight_bytes
from tests.planning.shapes import H100, MODEL, MOE
from tests.planning.test_plan import WITHOUT_TORCH
from tests.support.commands import megarl

LARGE = "more-models/Qwen3-235B-A22B"
LONG_ROWS = "cluster.nodes=64 data.max_prompt_tokens=2048 rollout.max_new_tokens=30720 rollout.prompts=1280"


@pytest.mark.parametrize("model", [MODEL, MOE])
def test_one_gpu_holds_every_parameter(model, configure):
    assert server_weight_bytes(configure(), model, ServerLayout(1)) == 2 * count_parameters(model)


@pytest.mark.parametrize(("ep", "attention_dp", "kv_heads"), [(1, 1, 1), (8, 4, 1), (2, 8, 2)])
def test_a_gpu_holds_its_share_of_the_experts_and_of_one_attention_rank(ep, attention_dp, kv_heads, configure):
    attention_tp, head_dim = 8 // attention_dp, MOE.layers[0].attention.head_dim
    attention = 2 * 512 * head_dim * (8 // attention_tp + kv_heads)
    layer = attention + 8 * 3 * 512 * 256 // 8 + 8 * 512 + 2 * (512 + head_dim)
    config = configure(f"rollout.tp=8 rollout.ep={ep} rollout.attention_dp={attention_dp}")
    servers = plan_servers(config, MOE, H100)
    assert servers.weight_bytes == 2 * (12 * layer + 2 * 1000 * 512 // attention_tp + 512)
    assert servers.cache_tokens == attention_dp * servers.cache_bytes // (12 * 2 * kv_heads * head_dim * 2)


def test_the_cache_follows_sglangs_flags(configure):
    def tokens(flag):
        return plan_servers(configure(f"rollout.server_args.{flag}"), MODEL, H100).cache_tokens

    whole = tokens("mem_fraction_static=0.8")
    assert tokens("mem_fraction_static=0.4") == pytest.approx(whole / 2, rel=0.01)
    assert tokens("kv_cache_dtype=fp8_e4m3") == pytest.approx(2 * tokens("kv_cache_dtype=auto"), abs=1)
    assert tokens("max_total_tokens=50000") == 50000


def test_a_small_model_is_advised_one_gpu_and_a_large_one_two_nodes(configure, sample_data):
    assert fitting_servers(configure(), MOE, H100)[0].layout == ServerLayout(1)
    options = fitting_servers(configure(LONG_ROWS), open_architecture(str(sample_data / LARGE), ""), H100)
    assert (options[0].layout, options[0].count, options[0].nodes) == (ServerLayout(16, 16, 4), 32, 2)
    assert min(option.layout.tp for option in options) == 8


def test_servers_that_do_not_fit_are_refused_and_the_plan_names_some_that_do(configure, sample_data):
    with pytest.raises(UserError, match=r"weights take 110 GiB.*megarl plan"):
        check_servers(configure("rollout.tp=4"), open_architecture(str(sample_data / LARGE), ""), H100)
    arguments = ["grpo_qwen3_30b_a3b", f"model.path={sample_data / LARGE}", "--gpus=512"]
    output = megarl("plan", *arguments, program=WITHOUT_TORCH)
    assert "recommended:\n  rollout.tp=16 rollout.ep=16 rollout.attention_dp=4  32 server(s)" in output
    assert "A server needs" in output and "Add GPUs" not in output


def test_a_kernel_that_reports_no_routes_is_refused_with_routing_replay(configure):
    config = configure("train.routing_replay=auto rollout.server_args.moe_runner_backend=flashinfer_trtllm")
    with pytest.raises(UserError, match="does not report the experts that it chooses"):
        plan_servers(config, MOE, H100)


def test_linear_attention_gives_a_share_of_the_cache_to_its_states(configure, sample_data):
    model, machine = open_architecture(str(sample_data / "more-models/Qwen3.5-27B"), ""), planned_machine("H100", 8)
    settings = "rollout.tp=4 data.max_prompt_tokens=1024 rollout.max_new_tokens=1024"
    few, many = (
        plan_servers(configure(f"{settings} rollout.server_args.max_mamba_cache_size={slots}"), model, machine)
        for slots in (50, 150)
    )
    assert few.row_bytes == 2048 * 16 * 2 * 256 * 2, "16 layers have one key head and one value head on each GPU"
    state_bytes = 48 * (48 * 128 * 128 * 4 + 3 * (16 + 16 + 48) * 128 * 2) / 4
    assert few.cache_bytes - many.cache_bytes == pytest.approx(100 * state_bytes, rel=1e-4)
    assert (few.cache_rows, many.cache_rows) == (10, 30)
