"""The gated delta rule over a prefix tree, against the rule applied a token at a time along each path."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megarl.config.schema import Config, ModelConfig, ParallelConfig
from megarl.core.errors import RunError, UserError
from megarl.models.attention import delta_rule
from megarl.models.attention.pieces import cut_into_pieces, plan_pieces
from megarl.models.families import read_architecture
from megarl.models.kernels import Kernels
from megarl.planning.hardware import Machine, choose_kernels
from megarl.planning.layout import plan_layout
from megarl.platform.delta_rule import DeltaInputs, run_one_token
from megarl.trainer.batching.tree import build_tree
from tests.models.test_families import QWEN3_5
from tests.support.ranks import run_ranks

MODEL = read_architecture(QWEN3_5, "")
H100 = Machine(gpus=("0",), capability=(9, 0), has_fla=True)


def plan_for(tree, window=4):
    pieces = cut_into_pieces([(segment.start, segment.path) for segment in tree.segments])
    return plan_pieces(pieces, np.arange(len(tree.tokens)), window, torch.from_numpy)


def random_tree(seed):
    """Return a tree with nested branches, some shorter than the convolution, and paths of several chunks."""
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(50, size=150)]
    for _ in range(9):
        stem = sequences[rng.integers(len(sequences))]
        sequences.append(
            np.r_[stem[: rng.choice([0, 1, 2, 64, 65, 140])], rng.integers(50, size=rng.choice([1, 2, 70]))]
        )
    return build_tree(sequences, share_prefixes=True, multiple=8)


def token_by_token(query, key, value, decay, rate):
    query, key = (F.normalize(x, dim=-1).repeat_interleave(2, 1) for x in (query, key))
    state, outputs = value.new_zeros(4, 16, 8), []
    for q, k, v, g, beta in zip(query, key, value, decay, rate, strict=True):
        state = state * g.exp()[:, None, None]
        state = state + torch.einsum("hk,hv->hkv", k, beta[:, None] * (v - torch.einsum("hkv,hk->hv", state, k)))
        outputs.append(torch.einsum("hkv,hk->hv", state, q) / 4)
    return torch.stack(outputs)


def random_inputs(tokens):
    torch.manual_seed(0)
    heads = torch.randn(tokens, 2, 16), torch.randn(tokens, 2, 16), torch.randn(tokens, 4, 8)
    return [*heads, -0.1 * torch.rand(tokens, 4), torch.rand(tokens, 4)]


@pytest.mark.parametrize("seed", range(3))
def test_outputs_and_gradients_are_those_of_each_path_alone(seed):
    plan = plan_for(tree := random_tree(seed))
    assert len(plan.levels) > 2
    inputs = [tensor.requires_grad_() for tensor in random_inputs(len(tree.tokens))]
    by_depth = DeltaInputs(*(tensor[plan.order] for tensor in inputs))
    output = delta_rule.tree_delta_rule(delta_rule.torch_delta_rule, by_depth, plan.levels)[plan.inverse]
    ours = output[np.concatenate(tree.paths)]
    expected = torch.cat([token_by_token(*(tensor[path] for tensor in inputs)) for path in tree.paths])
    grad = torch.randn_like(expected)
    found, wanted = ([result, *torch.autograd.grad(result, inputs, grad)] for result in (ours, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5)


def test_decoding_gives_the_same_outputs():
    inputs, state, outputs = random_inputs(20), torch.zeros(1, 4, 16, 8), []
    for token in range(20):
        output, state = run_one_token(DeltaInputs(*(tensor[token : token + 1] for tensor in inputs)), state)
        outputs.append(output)
    torch.testing.assert_close(torch.cat(outputs), token_by_token(*inputs))


@pytest.mark.parametrize("window", [1, 2, 4])
def test_the_convolution_sees_each_tokens_own_ancestors(window):
    plan = plan_for(tree := random_tree(0), window)
    seen = plan.windows.index_fill(0, plan.above_root, -1).unfold(0, window, 1)[plan.outputs][plan.inverse]
    for path in tree.paths:
        assert torch.equal(seen[path], F.pad(torch.from_numpy(path), (window - 1, 0), value=-1).unfold(0, window, 1))


def test_a_dialogue_is_not_cut_where_nothing_branches():
    prompt = np.arange(10)
    turns = [np.r_[prompt, 100 * episode + np.arange(5 * turn)] for episode in (1, 2) for turn in range(1, 9)]
    assert [level.lengths for level in plan_for(build_tree(turns, True)).levels] == [[10], [40, 40]]


def test_the_kernel_gets_each_pieces_chunks():
    (level,) = plan_for(build_tree([np.arange(129), np.arange(1, 65)], True)).levels
    assert level.bounds.tolist() == [0, 129, 193] and level.chunks.tolist() == [[0, 0], [0, 1], [0, 2], [1, 0]]


@pytest.mark.parametrize(
    ("machine", "settings", "expected"),
    [
        (Machine(), {}, False),
        (H100, {}, True),
        (replace(H100, has_fla=False), {"linear_attention": "torch"}, False),
        (replace(H100, has_fla=False), {}, "make install-fla"),
        (H100, {"dtype": "float32"}, "model.linear_attention=torch"),
        (Machine(), {"linear_attention": "fla"}, "on a GPU"),
    ],
)
def test_a_gpu_takes_the_torch_form_only_if_asked(machine, settings, expected):
    config = Config(model=ModelConfig(path="", **settings))
    if isinstance(expected, bool):
        assert choose_kernels(config, machine, MODEL).fla == expected
    else:
        with pytest.raises(UserError, match=expected):
            choose_kernels(config, machine, MODEL)


def test_tensor_and_context_parallelism_together_must_split_the_key_heads():
    with pytest.raises(UserError, match=r"parallel.cp=4 cannot split linear attention with 4 key heads.*Valid: 1, 2;"):
        plan_layout(ParallelConfig(tp=2, cp=4), MODEL, None, on_gpu=False)


def start_up_check(fault):
    from megarl.trainer.linear_attention_check import check_linear_attention

    def kernel(inputs, states, level):
        if fault == "does not compile":
            raise RuntimeError("no compiler\nand more")
        if states is not None and fault:
            states = None if fault == "loses the state" else states.detach()
        return delta_rule.torch_delta_rule(inputs, states, level)

    delta_rule.fla_delta_rule, notices = kernel, []
    layout = plan_layout(ParallelConfig(), MODEL, 1, on_gpu=False)
    job = SimpleNamespace(kernels=Kernels(fla=True), model=SimpleNamespace(architecture=MODEL), layout=layout)
    check_linear_attention(job, torch.device("cpu"), notices.append)
    return notices


def test_the_start_up_check_passes_a_right_kernel():
    ((notice,),) = run_ranks(1, start_up_check, None)
    assert "flash-linear-attention" in notice.text


@pytest.mark.parametrize("fault", ["loses the state", "loses the state's gradient", "does not compile"])
def test_the_start_up_check_refuses_a_wrong_kernel(fault):
    with pytest.raises(RunError, match=r"(% off the torch form on this GPU|no compiler)\). Set model.linear_attention"):
        run_ranks(1, start_up_check, fault)
