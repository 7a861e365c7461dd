"""The memory plan counts every frozen model in the list, each at its own size."""

import json

import pytest

from megarl.models.families import read_architecture
from megarl.models.weight_table import count_parameters
from megarl.planning.plan import plan
from tests.planning.shapes import DENSE, MODEL

TEACHER = DENSE | {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 24}
REFERENCE_BYTES, TEACHER_BYTES = 2 * count_parameters(MODEL), 2 * count_parameters(read_architecture(TEACHER, ""))


@pytest.fixture
def plans(configure, tmp_path):
    """Return a function that plans a run with a reference policy on one GPU, first without a teacher and then with."""
    (tmp_path / "config.json").write_text(json.dumps(TEACHER))

    def plan_both(offload):
        settings = "algorithm.kl_coef=0.1 train.offload_reference=false cluster.colocate=true"
        with_teacher = f"{settings} teacher.path={tmp_path} teacher.offload={offload}"
        return [plan(configure(each), MODEL, "H100", 1) for each in (settings, with_teacher)]

    return plan_both


def test_a_resident_teacher_is_counted_beside_the_reference(plans):
    before, after = plans(offload=False)
    loading, update = after["memory"]["loading"], after["memory"]["update"]
    assert (loading["reference"], loading["teacher"]) == (REFERENCE_BYTES, TEACHER_BYTES)
    assert update["reference"] == REFERENCE_BYTES and update["teacher"] >= TEACHER_BYTES
    assert update["activations_estimate"] > before["memory"]["update"]["activations_estimate"], "it has padding too"
    assert after["host_memory"]["offloaded"] - before["host_memory"]["offloaded"] == TEACHER_BYTES


def test_an_offloaded_teacher_is_counted_on_the_host_and_for_its_own_pass(plans):
    before, after = plans(offload=True)
    update = after["memory"]["update"]
    assert "teacher" not in after["memory"]["loading"]
    assert update["teacher"] > 0 and update["teacher"] + update["activations_estimate"] > TEACHER_BYTES
    assert after["host_memory"]["offloaded"] - before["host_memory"]["offloaded"] == TEACHER_BYTES


def test_lora_needs_no_second_model_as_its_reference_and_little_state(configure):
    full, adapted = (
        plan(configure(f"algorithm.kl_coef=0.1 train.offload_reference=false {more}"), MODEL, "H100", 8)["memory"]
        for more in ("", "lora.rank=8")
    )
    assert "reference" in full["update"] and "reference" not in adapted["update"]
    assert full["update"]["weights"] < adapted["update"]["weights"] < 1.05 * full["update"]["weights"]
    assert all(0 < adapted["update"][part] < 0.05 * full["update"][part] for part in ("gradients", "optimizer"))
