"""The check before a run that the trainer's state fits on the GPUs and the hosts."""

from dataclasses import replace

import pytest

from megarl.checkpoint.model_folder import open_architecture
from megarl.config.load import load_any_config
from megarl.config.schema import ParallelConfig
from megarl.core.errors import UserError
from megarl.models.families import read_architecture
from megarl.planning.fit import check_memory
from megarl.planning.layout import plan_layout
from megarl.planning.plan import planned_machine
from tests.planning.shapes import DENSE, H100
from tests.support.commands import ROOT


def test_state_that_does_not_fit_the_gpu_is_refused(configure):
    model, config = read_architecture(DENSE | {"hidden_size": 2**14, "num_hidden_layers": 400}, ""), configure()
    with pytest.raises(UserError, match="megarl plan"):
        check_memory(config, model, plan_layout(ParallelConfig(), model, 1, True), H100, 1)
    check_memory(config, model, plan_layout(ParallelConfig(pp=8), model, 64, True), replace(H100, host_bytes=2**38), 8)


@pytest.mark.parametrize(
    ("settings", "gib", "message"),
    [
        ([], 100, "offloaded state needs 99 GiB"),
        (["checkpoint.background=true"], 200, "199 GiB.*checkpoint.background=false"),
        (["train.offload_optimizer=true", "checkpoint.rollback=true"], 240, "199 GiB.*checkpoint.rollback=false"),
    ],
)
def test_the_host_must_hold_what_is_offloaded_and_what_comes_on_top(settings, gib, message, sample_data):
    config = load_any_config(ROOT / "conf/acpo_offpolicy.yaml", settings)
    model, machine = open_architecture(str(sample_data / "models/Qwen2.5-7B"), ""), planned_machine("H100", 4)
    arguments = config, model, plan_layout(config.parallel, model, 4, on_gpu=True)
    with pytest.raises(UserError, match=message):
        check_memory(*arguments, replace(machine, host_bytes=gib * 2**30), 4)
    check_memory(*arguments, replace(machine, host_bytes=250 * 2**30), 4)
