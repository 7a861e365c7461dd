"""train.max_tokens=auto."""

from dataclasses import replace

import pytest

from megarl.models.families import read_architecture
from megarl.planning.hardware import Machine
from megarl.planning.placement import place
from megarl.planning.plan import plan
from megarl.planning.scoring_models import policy_layout
from megarl.planning.token_budget import TokenBudget, token_budget
from tests.planning.shapes import DENSE

SMOLLM2 = read_architecture(DENSE | {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}, "")
LARGER = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151936}
SHORT_ROWS = "data.max_prompt_tokens=512 rollout.max_new_tokens=512"


def on_a_cpu(config, gib):
    layout = policy_layout(config, SMOLLM2, 1, on_gpu=False)
    return token_budget(config, SMOLLM2, layout, Machine(host_bytes=gib * 2**30), place(config, 0, 1, spread=False))


def test_a_cpu_fills_its_cache_and_goes_further_only_as_its_memory_allows(configure):
    budgets = [on_a_cpu(configure(), gib) for gib in (2, 16, 256)]
    assert budgets == [TokenBudget(512, 512), TokenBudget(4096, 640), TokenBudget(8192, 640)]


def test_a_number_is_taken_as_it_is(configure):
    assert on_a_cpu(configure("train.max_tokens=9000"), 2) == TokenBudget(9000, 9000)


@pytest.mark.parametrize(("gpu", "layers", "tokens"), [("H200", 28, 16384), ("L40S", 24, 4096), ("L40S", 28, 2048)])
def test_a_gpu_takes_the_largest_size_that_the_plan_says_fits(gpu, layers, tokens, configure):
    shape = DENSE | LARGER | {"tie_word_embeddings": True, "num_hidden_layers": layers}
    config, model = configure(SHORT_ROWS), read_architecture(shape, "")
    planned = plan(config, model, gpu, 1)
    assert planned["fits"] and planned["max_tokens"] == tokens
    larger = replace(config, train=replace(config.train, max_tokens=tokens + 2048))
    assert plan(larger, model, gpu, 1)["fits"] == (tokens == 16384)


def test_a_gpu_keeps_a_long_prompts_samples_together_if_they_fit(configure):
    config = configure("data.max_prompt_tokens=30000 rollout.max_new_tokens=512 train.recompute=full")
    model = read_architecture(DENSE | LARGER, "")
    assert [plan(config, model, gpu, 1)["max_tokens"] > 30000 + 8 * 512 for gpu in ("H200", "A100-40GB")] == [
        True,
        False,
    ]


def test_a_gpu_stays_low_where_the_plan_does_not_count_the_memory(configure):
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
    heads |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    model = read_architecture(DENSE | heads | {"model_type": "qwen3_5_text"}, "")
    sizes = [
        plan(configure(f"{SHORT_ROWS} model.linear_attention={form}"), model, "H200", 1)["max_tokens"]
        for form in ("auto", "torch")
    ]
    assert sizes == [16384, 8192]
