"""A model whose layers differ: Qwen3's experts, with a dense MLP in the first layer.

No supported family has such layers, since SGLang's Qwen3-MoE ignores `mlp_only_layers`. transformers honours it, so
these tests replace the family's reader with one that does too.
"""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megarl.checkpoint.model_folder import open_model
from megarl.cli.convert import convert
from megarl.config.schema import ParallelConfig
from megarl.models.architecture import Layer
from megarl.models.blocks.mlp import DenseMlp
from megarl.models.families import qwen3_moe
from megarl.models.weight_table import count_parameters
from megarl.planning.activations import activation_bytes
from megarl.planning.flops import Flops
from megarl.planning.layout import plan_layout
from megarl.planning.memory import rank_parameters
from tests.support import oracle
from tests.support.equality import assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import write_tiny_model

_read_uniform = qwen3_moe.read


def read_with_dense_layers(config):
    dense = config.get("mlp_only_layers")
    config.ignore("mlp_only_layers")
    model = _read_uniform(config)
    layers = [
        Layer(layer.attention, config.dense_mlp()) if n in dense else layer for n, layer in enumerate(model.layers)
    ]
    return replace(model, layers=tuple(layers))


def use_the_reader_on_a_rank(_stop):
    qwen3_moe.read = read_with_dense_layers


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(qwen3_moe, "read", read_with_dense_layers)
    return write_tiny_model(tmp_path / "model", "qwen3_moe", mlp_only_layers=[0], intermediate_size=400)


def test_each_pipeline_stage_is_planned_from_its_own_layers(folder, tmp_path):
    model, theirs = open_model(folder, "").architecture, oracle.load_hf(folder)
    layout = plan_layout(ParallelConfig(pp=2), model, 2, on_gpu=True)
    first_stage = sum(
        p.numel() for part in (theirs.model.embed_tokens, theirs.model.layers[:2]) for p in part.parameters()
    )
    planned = [sum(rank_parameters(model, layout, stage)) for stage in range(2)]
    assert planned == [first_stage, theirs.num_parameters() - first_stage]
    assert count_parameters(model) == theirs.num_parameters()

    config = replay_config(tmp_path, folder, {"train.recompute": "none", "train.max_tokens": 8192})
    all_experts = replace(model, layers=model.layers[1:2] * 4)
    all_dense = replace(model, layers=model.layers[:1] * 4)
    assert isinstance(model.layers[0].mlp, DenseMlp) and all_experts.experts
    first, last = (
        [activation_bytes(config, each, layout, 2, stage, 64).training for each in (all_experts, model, all_dense)]
        for stage in range(2)
    )
    assert first[0] < first[1] < first[2] and last[0] == last[1]


def test_flops_are_those_that_torch_counts_in_transformers(folder):
    theirs, tokens = oracle.load_hf(folder), 10
    theirs.set_attn_implementation("eager")  # It computes every query-key pair, masked or not.
    with FlopCounterMode(display=False) as counter:
        theirs(torch.arange(tokens)[None])
    counts = {name: sum(by_operator.values()) for name, by_operator in counter.get_flop_counts().items()}
    expected = counter.get_total_flops() - sum(count for name, count in counts.items() if name.endswith("rotary_emb"))
    assert Flops.of(open_model(folder, "").architecture).total(tokens, tokens**2, tokens) == expected


def test_it_trains_as_the_oracle_does_and_its_checkpoint_converts(folder, tmp_path):
    config = replay_config(tmp_path, folder, {"parallel.pp": 2})
    replay(config, 2, use_the_reader_on_a_rank)
    assert_matches_oracle(config)
    convert(str(tmp_path / "run/checkpoints/step-000002"), tmp_path / "hf", "hf")
    torch.testing.assert_close(*map(oracle.read_tensors, (tmp_path / "run/hf", tmp_path / "hf")), rtol=0, atol=0)
