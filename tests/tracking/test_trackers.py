"""TensorBoard and offline W&B, across a resume."""

from contextlib import nullcontext

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megarl.config.show import to_yaml
from megarl.core.records import StepDone
from megarl.core.system.stop import StopRequest
from megarl.launch import session
from megarl.launch.preflight import prepare_job
from tests.support.commands import megarl
from tests.support.equality import replay_config
from tests.support.tiny import read_jsonl

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


@pytest.mark.full
def test_both_trackers_continue_the_same_run(tiny, tmp_path):
    tracking = {"tracking.loggers": "['console','tensorboard','wandb']", "tracking.tags": "[first-tag]"}
    config = replay_config(
        tmp_path, tiny(), tracking | {"tracking.project": "my-project", "tracking.entity": "my-team"}
    )
    (tmp_path / "conf.yaml").write_text(to_yaml(config))
    for steps, torchrun in ((1, 0), (2, 1)):
        megarl("train", tmp_path / "conf.yaml", f"run.steps={steps}", torchrun=torchrun, environment=OFFLINE)

    run = tmp_path / "run"
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/grad_norm")
    expected = [(line["step"], pytest.approx(line["train/grad_norm"])) for line in read_jsonl(run / "metrics.jsonl")]
    assert [(event.step, event.value) for event in events] == expected and len(expected) == 2
    files = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{(run / 'wandb-id.txt').read_text()}.wandb"] * 2
    for file in files:
        assert all(word in file.read_bytes() for word in (b"my-project", b"my-team", b"first-tag", b"train/grad_norm"))


def test_a_tracker_that_fails_is_dropped_with_a_warning(tiny, tmp_path, monkeypatch, capfd):
    def broken(step, metrics):
        raise ConnectionResetError("lost")

    monkeypatch.setattr(session, "trackers", lambda *_: nullcontext([broken]))
    with session.run_session(prepare_job(replay_config(tmp_path, tiny())), StopRequest(), "log") as (_, report):
        for step in (1, 2):
            report(StepDone(step, 2, {"reward/mean": 0.5}))
    output = capfd.readouterr().out
    assert output.count("a tracker failed") == 1 and "step 2/2" in output
