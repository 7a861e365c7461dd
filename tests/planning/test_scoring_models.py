"""The memory plan counts every frozen model in the list, each at its own size."""

import pytest

from megarl.models.families import read_architecture
from megarl.models.weight_table import count_parameters
from megarl.planning import activations, memory
from megarl.planning.layout import plan_layout
from megarl.planning.plan import plan
from megarl.planning.scoring_models import ScoringModelSpec, scoring_model_specs
from tests.planning.shapes import DENSE, MODEL

TEACHER = read_architecture(DENSE | {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 24}, "")
REFERENCE_BYTES, TEACHER_BYTES = 2 * count_parameters(MODEL), 2 * count_parameters(TEACHER)


@pytest.fixture
def plans(configure, monkeypatch):
    """Return a function that plans a run with a reference policy on one GPU, first without a teacher and then with."""

    def plan_both(offload):
        def with_teacher(config, policy, layout):
            own_layout = plan_layout(config.parallel, TEACHER, layout.ranks, on_gpu=True)
            teacher = ScoringModelSpec("teacher", TEACHER, own_layout, offload)
            return [*scoring_model_specs(config, policy, layout), teacher]

        config = configure("algorithm.kl_coef=0.1 train.offload_reference=false cluster.colocate=true")
        without = plan(config, MODEL, "H100", 1)
        for module in (activations, memory):
            monkeypatch.setattr(module, "scoring_model_specs", with_teacher)
        return without, plan(config, MODEL, "H100", 1)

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
