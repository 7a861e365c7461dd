"""Which kernels a config gets on which hardware."""

from dataclasses import replace

import pytest

from megarl.core.errors import UserError
from megarl.planning.hardware import Machine, choose_kernels
from tests.planning.shapes import H100, MODEL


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
def test_a_setting_that_the_hardware_does_not_support_is_refused(settings, machine, message, configure):
    with pytest.raises(UserError, match=message):
        choose_kernels(configure(settings), machine, MODEL)


def test_a_gpu_without_te_trains_on_the_local_layers(configure):
    chosen = [
        str(choose_kernels(configure(), m, MODEL)) for m in (H100, replace(H100, has_te=False), Machine(has_te=True))
    ]
    assert chosen == ["TE layers, varlen attention", "local layers, varlen attention", "local layers, SDPA"]


def test_gradient_accumulation_is_fused_on_any_machine_unless_the_weights_are_frozen(configure):
    assert all(choose_kernels(configure(), m, MODEL).fused_accumulation for m in (H100, Machine()))
    assert not choose_kernels(configure("lora.rank=8"), H100, MODEL).fused_accumulation


def test_the_head_is_compiled_on_a_gpu_unless_told_otherwise(configure):
    cases = [(configure(), H100), (configure("model.head=torch"), H100), (configure(), Machine())]
    assert [choose_kernels(*case, MODEL).compiled_head for case in cases] == [True, False, False]


def test_delayed_scaling_keeps_gradients_in_e5m2_unless_told_otherwise(configure):
    settings = ["fp8.recipe=delayed", "fp8.recipe=delayed fp8.format=e4m3", "fp8.recipe=blockwise"]
    assert [choose_kernels(configure(text), H100, MODEL).fp8_format for text in settings] == ["hybrid", "e4m3", "e4m3"]
