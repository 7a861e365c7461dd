"""What a GPU rank does before it trains: importing Megatron, joining the others and choosing its attention kernel."""

import ast
import importlib.util
import inspect
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import attention

from megarl.core.errors import RunError
from megarl.launch.rank import join_ranks
from megarl.models.attention import varlen as varlen_attention
from megarl.trainer.collectives import gather_all
from tests.support.commands import megarl
from tests.support.equality import STEPS, replay_config
from tests.support.kernels import use_kernels
from tests.support.ranks import replay, run_ranks


def test_packages_that_assert_on_a_gpu_are_never_imported(tmp_path):
    for name in ("deep_ep", "flash_mla", "flashinfer", "modelopt"):
        (tmp_path / f"{name}.py").write_text("raise AssertionError('Duplicate NCCL runtime found')")
    program = "from megarl.platform.device import activate; activate(True); import megarl.loop"
    program += "; import sglang.srt.utils.patch_torch"  # The push on shared GPUs needs it.
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    megarl(program=("-c", program), environment={"PYTHONPATH": path})


def join_as_on_gpus(store):
    """Replace NCCL with a backend that moves no data."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    rank, initialize = dist.get_rank(), dist.init_process_group
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group = lambda backend, **options: initialize(backend.replace("nccl", "fake"), **options)
    with mock.patch("torch.cuda.set_device"):
        join_ranks(True, rank, 1, init_method=f"file://{store}", rank=rank, world_size=2)
    inherited = dist.new_group([0, 1])  # As Megatron makes its own.
    return gather_all(rank), dist.get_backend_config(inherited)


def test_objects_go_over_gloo_in_every_group_of_a_gpu_run(tmp_path):
    assert run_ranks(2, join_as_on_gpus, tmp_path / "store") == [([0, 1], "cpu:gloo,cuda:fake")] * 2


def with_flash_attention_4(fault, stop):
    """Register a stand-in under FlashAttention-4's name, which is faulty on rank 1 alone."""
    use_kernels({"varlen_attention": True, "flash_attention_4": True}, stop)
    working, is_faulty = varlen_attention.kernel_forward, dist.get_rank() == 1

    def register():
        if is_faulty and fault == "missing":
            raise ModuleNotFoundError("No module named 'flash_attn'")
        return SimpleNamespace(remove=lambda: None)

    def forward(*inputs):
        if is_faulty and attention.current_flash_attention_impl():
            assert fault != "raises", "unsupported head size"
            output, *state = working(*inputs)
            return output * (2 if fault == "wrong" else 1), *state
        return working(*inputs)

    attention.register_flash_attention_impl("FA4", register_fn=register)
    varlen_attention.kernel_forward = forward


def kernel_in_use(config, fault):
    from tests.support.ranks import replay_on_this_rank

    events = replay_on_this_rank(config, 2, partial(with_flash_attention_4, fault))
    return attention.current_flash_attention_impl(), " ".join(getattr(event, "text", "") for event in events)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (None, ""),
        ("raises", "unsupported head"),
        pytest.param("missing", "No module", marks=pytest.mark.full),
        pytest.param("wrong", "off SDPA", marks=pytest.mark.full),
    ],
)
def test_all_ranks_take_one_kernel_and_the_run_says_which(fault, reason, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(), steps=STEPS[:1])
    for active, said in run_ranks(2, kernel_in_use, config, fault):
        assert active == (None if fault else "FA4")
        assert f"attention runs on FlashAttention-{2 if fault else 4}" in said and reason in said


def test_a_kernel_that_was_asked_for_by_name_is_never_replaced(tiny, tmp_path):
    config = replay_config(tmp_path, tiny())
    config = replace(config, model=replace(config.model, attention="fa4"))
    with pytest.raises(RunError, match=r"FlashAttention-4 failed its start-up check .* Set model\.attention=auto"):
        replay(config, 2, partial(with_flash_attention_4, "wrong"))


def test_torchs_calls_fit_the_installed_flash_attention_4(monkeypatch):
    """Our operator calls go through torch's own wrappers, to the signatures in FlashAttention-4's source."""
    from torch.nn.attention import _fa4

    source = Path(importlib.util.find_spec("flash_attn").submodule_search_locations[0]) / "cute/interface.py"
    functions = {node.name: node for node in ast.parse(source.read_text()).body if isinstance(node, ast.FunctionDef)}
    calls = {}

    def kernel(name, result):
        names = [argument.arg for argument in functions[name].args.args]
        signature = inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names])

        def call(*args, **kwargs):
            calls[name] = signature.bind_partial(*args, **kwargs).arguments
            return result(*args)

        return call

    module = SimpleNamespace(
        _flash_attn_fwd=kernel("_flash_attn_fwd", lambda q, *_: (q.clone(), torch.zeros(4, len(q)))),
        _flash_attn_bwd=kernel("_flash_attn_bwd", lambda *inputs: inputs[:3]),
    )
    monkeypatch.setattr(_fa4, "_FA4_MODULE_PATH", "stand-in")
    monkeypatch.setattr(_fa4, "_fa4_import_module", lambda _: module)
    monkeypatch.setattr(_fa4, "_get_device_major", lambda _: 9)
    monkeypatch.setattr(_fa4, "_fa4_common_support_error", lambda *_, **__: None)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", _fa4._fa4_flash_attention_forward_impl)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", _fa4._fa4_flash_attention_backward_impl)
    bounds = torch.tensor([0, 5, 8]), torch.tensor([0, 5, 10])
    runs = varlen_attention.KernelCall(slice(0, 8), torch.arange(10) % 8, *bounds, 5, 5, is_causal=True)
    inputs = [torch.zeros(8, heads, 64, requires_grad=True) for heads in (4, 2, 2)]
    varlen_attention.varlen_attention(*inputs, varlen_attention.VarlenPlan(runs, [])).sum().backward()
    assert len(calls) == 2
    for arguments in calls.values():
        assert arguments["causal"] and arguments["cu_seqlens_q"] is runs.query_bounds
        assert arguments["cu_seqlens_k"] is runs.key_bounds and len(arguments["k"]) == 10
