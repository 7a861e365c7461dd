"""Scaled RoPE against transformers' own rotary embedding, in the trainer and in the SGLang server."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from megarl.core.errors import UserError
from megarl.models.families import read_architecture
from megarl.models.rope import rotation
from tests.models.test_families import BASE
from tests.support.commands import megarl, write_live_config
from tests.support.equality import assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import read_jsonl, write_tiny_model

FIELDS = BASE | {"head_dim": 128, "max_position_embeddings": 32768}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3 = YARN | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "change",
    [
        {"rope_theta": 1e6},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3},
        {"rope_theta": 1e6, "rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        {"rope_parameters": YARN | {"rope_theta": 5e4, "beta_fast": 16, "beta_slow": 2, "truncate": False}},
    ],
)
def test_the_rotation_is_that_of_transformers(change):
    positions, heads = torch.tensor([0, 1, 5, 100, 9000, 32767]), torch.randn(6, 2, 128)
    ours = rotation(read_architecture(FIELDS | change, ""), positions, torch.float32, fused=False)
    cos, sin = LlamaRotaryEmbedding(AutoConfig.for_model(**FIELDS | change))(heads, positions[None])
    assert torch.equal(ours.cos[:, 0], cos[0])
    torch.testing.assert_close(ours(heads), apply_rotary_pos_emb(heads, heads, cos[0], sin[0])[0])


def test_yarn_keeps_its_scale_on_transformer_engines_layers():
    """Transformer Engine's fused kernel has no scale, so YaRN must not use it."""
    model = read_architecture(FIELDS | {"rope_scaling": YARN}, "")
    positions, heads = torch.arange(4), torch.randn(4, 2, 128)
    assert torch.equal(*(rotation(model, positions, torch.float32, fused)(heads) for fused in (True, False)))


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        (
            {"rope_type": "dynamic", "factor": 2.0},
            "rope_type 'dynamic' is not supported, since it changes with a row's length",
        ),
        ({"rope_type": "llama3", "factor": 8.0}, "needs low_freq_factor"),
        (YARN | {"factor": None}, "needs factor"),
        (YARN | {"attention_factor": 1.0}, "attention_factor is not supported"),
        (YARN | {"factor": 2.0}, r"max_position_embeddings \(32768\) must be at most.*\(16384\)"),
    ],
)
def test_a_scaling_that_cannot_be_computed_exactly_is_refused(scaling, message):
    with pytest.raises(UserError, match=message):
        read_architecture(FIELDS | {"rope_scaling": scaling}, "config.json")


@pytest.fixture(scope="module")
def yarn_model(tmp_path_factory):
    scaling = YARN | {"rope_theta": 1e4, "original_max_position_embeddings": 128}
    return write_tiny_model(tmp_path_factory.mktemp("yarn"), "qwen3", rope_parameters=scaling)


def test_a_yarn_model_trains_as_the_oracle_does(yarn_model, tmp_path):
    replay(config := replay_config(tmp_path, yarn_model))
    assert_matches_oracle(config)


@pytest.mark.full
def test_the_sglang_server_and_the_trainer_agree_on_a_yarn_model(yarn_model, tmp_path):
    megarl("train", write_live_config(tmp_path, yarn_model), "rollout.engine=sglang")
    assert [line["rollout/logprob_gap"] < 1e-4 for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [True] * 3
