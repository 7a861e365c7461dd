"""The same command again, for a run that has no step left."""

import shutil

import pytest
import yaml

from megarl.core.records import Notice, StepDone
from tests.support.checkpoints import as_version_1
from tests.support.commands import megarl, write_live_config
from tests.support.equality import replay_config
from tests.support.ranks import replay
from tests.support.tiny import ragged_rows, read_jsonl, write_jsonl

STEPS = [ragged_rows(seed) for seed in range(3)]
CHANGED = {"run.steps": 2, "optim.lr": 0.5}


def recorded_lr(run):
    return yaml.safe_load((run / "config.yaml").read_text())["optim"]["lr"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    replay(replay_config(folder, tiny(), {"run.steps": 2}, STEPS))
    return folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_it_says_that_nothing_is_left_and_changes_no_file(run, finished, tiny, tmp_path):
    events = replay(replay_config(tmp_path, tiny(), CHANGED | {"model.dtype": "bfloat16"}, STEPS))
    (warning,) = [event.text for event in events if isinstance(event, Notice) and event.warning]
    assert "nothing is left to train" in warning and "optim.lr" in warning
    assert not any(isinstance(event, StepDone) for event in events)
    assert contents(run) == contents(finished)


def test_a_version_1_run_gets_its_missing_model_and_its_true_config_back(run, finished, tiny, tmp_path):
    shutil.rmtree(as_version_1(run) / "hf")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("lr: 0.003", "lr: 0.25"))
    assert recorded_lr(run) == 0.25
    said = " ".join(getattr(event, "text", "") for event in replay(replay_config(tmp_path, tiny(), CHANGED, STEPS)))
    assert "optim.lr" in said and "head_chunk" not in said and "fp8.format" not in said
    assert contents(run / "hf") == contents(finished / "hf") and recorded_lr(run) == 3e-3


def test_an_extended_run_records_its_new_settings_and_never_keeps_an_older_model(run, finished, tiny, tmp_path):
    replay(config := replay_config(tmp_path, tiny(), CHANGED | {"run.steps": 3}, STEPS))
    extended = contents(run / "hf")
    assert recorded_lr(run) == 0.5 and extended != contents(finished / "hf")
    # As if it had been killed between its last save and its export.
    shutil.copytree(finished / "hf", run / "hf", dirs_exist_ok=True)
    shutil.copyfile(finished / ".hf-step", run / ".hf-step")
    replay(config)
    assert contents(run / "hf") == extended


@pytest.mark.full
def test_a_run_of_epochs_that_lacks_its_last_evaluation_completes_it(tiny, tmp_path):
    run, length = tmp_path / "run", ["run.steps=null", "run.epochs=1", "rollout.prompts=5"]
    train = ["train", write_live_config(tmp_path, tiny()), *length, f"data.eval={tmp_path}/train.jsonl"]
    megarl(*train)
    *lines, last = read_jsonl(run / "metrics.jsonl")
    write_jsonl(run / "metrics.jsonl", [*lines, {name: last[name] for name in last if not name.startswith("eval/")}])
    assert "nothing is left to train" in megarl(*train, "optim.lr=0.5")
    assert read_jsonl(run / "metrics.jsonl") == [*lines, last] and recorded_lr(run) == 0.01
