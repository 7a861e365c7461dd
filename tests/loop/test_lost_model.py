"""Saving and resuming after model.path has been deleted."""

import shutil
from dataclasses import replace
from functools import partial

import pytest

from megarl.checkpoint.manifest import read_manifest
from megarl.checkpoint.model_folder import open_model
from megarl.config.methods import OBJECTIVES, Needs
from megarl.core.errors import RunError, UserError
from megarl.core.files import by_step
from megarl.trainer.collectives import run_on_rank_zero
from tests.support.checkpoints import as_version_1, flip_tensor_bit, prepare_resume
from tests.support.commands import Command, write_live_config
from tests.support.equality import assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import ragged_rows, read_jsonl

STEPS = [ragged_rows(seed) for seed in range(5)]


def delete_in_first_update(model, stop):
    from megarl.trainer.learner import Learner

    update = Learner.update

    def deleting(*arguments):
        run_on_rank_zero(lambda: shutil.rmtree(model, ignore_errors=True))
        return update(*arguments)

    Learner.update = deleting


@pytest.fixture(scope="module")
def two_steps(tiny, tmp_path_factory):
    """The run's folder, and the model.path that was deleted in its first step."""
    folder = tmp_path_factory.mktemp("lost-model")
    model = shutil.copytree(tiny(), folder / "model")
    config = replay_config(folder, model, {"run.steps": 2, "run.save_every": 1, "checkpoint.hf_every": 2}, STEPS)
    replay(config, inject=partial(delete_in_first_update, model))
    assert not model.exists()
    return folder / "run", model


@pytest.fixture
def run(two_steps, tmp_path):
    return shutil.copytree(two_steps[0], tmp_path / "run")


def test_checkpoints_snapshots_and_the_final_model_are_still_whole(run, tiny):
    for name in ("checkpoints/step-000001", "checkpoints/step-000002", "snapshots/step-000002", "hf"):
        assert open_model(run / name, "").architecture == open_model(tiny(), "").architecture
        for file in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
            assert (run / name / file).read_bytes() == (tiny() / file).read_bytes()


WAYS = {
    "same-command": lambda run, model: model,
    "checkpoint": lambda run, model: run / "checkpoints/step-000002",
    "final-model": lambda run, model: run / "hf",
    "snapshot": lambda run, model: run / "snapshots/step-000002",
    "copy-of-the-checkpoint": lambda run, model: shutil.copytree(run / "checkpoints/step-000002", run.parent / "copy"),
    "copy-of-the-final-model": lambda run, model: shutil.copytree(run / "hf", run.parent / "copy"),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("way", WAYS)
def test_the_checkpoint_stands_in_unless_a_reference_is_needed(way, version, run, two_steps, tiny, tmp_path):
    path = WAYS[way](as_version_1(run) if version == 1 else run, two_steps[1])
    job, notices = prepare_resume(replay_config(tmp_path, path, steps=STEPS))
    assert job.state.step == 2 and job.model.path == run / "checkpoints/step-000002"
    assert job.inputs["model.path"] == open_model(tiny(), "").fingerprint()
    assert "model.path does not hold the model that the run began with" in notices
    with pytest.raises(UserError, match=r"model\.path: .*algorithm\.kl_coef needs the model that the run began with"):
        prepare_resume(replay_config(tmp_path, path, {"algorithm.kl_coef": 0.1}, STEPS))


def test_a_built_in_that_needs_a_reference_never_gets_the_checkpoint_as_one(run, tmp_path, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "clipped", replace(OBJECTIVES["clipped"], needs=Needs(reference=True)))
    with pytest.raises(UserError, match=r"algorithm\.objective needs the model that the run began with"):
        prepare_resume(replay_config(tmp_path, run / "hf", steps=STEPS))


@pytest.mark.parametrize(
    "way", [way if way == "checkpoint" else pytest.param(way, marks=pytest.mark.full) for way in WAYS]
)
def test_a_command_that_resumed_once_does_so_again_after_its_checkpoint_is_pruned(way, run, two_steps, tiny, tmp_path):
    path, settings = WAYS[way](run, two_steps[1]), {"checkpoint.keep": 1, "run.save_every": 1}
    for steps in (4, 5):
        replay(config := replay_config(tmp_path, path, settings | {"run.steps": steps}, STEPS))
    assert list(by_step(run / "checkpoints")) == [5]
    config.model.path = str(tiny())
    assert_matches_oracle(config, STEPS)
    assert (
        read_manifest(run / "checkpoints/step-000005")["inputs"]["model.path"] == open_model(tiny(), "").fingerprint()
    )
    for path, settings in ((two_steps[1], {}), (tiny(), {"algorithm.kl_coef": 0.1})):
        assert prepare_resume(replay_config(tmp_path, path, settings, STEPS))[0].state.step == 5


def test_a_corrupt_checkpoint_does_not_stand_in(run, two_steps, tmp_path):
    flip_tensor_bit(run / "checkpoints/step-000002")
    job, _ = prepare_resume(replay_config(tmp_path, two_steps[1], steps=STEPS))
    assert job.model.path == job.resume.folder.path == run / "checkpoints/step-000001"


def test_nothing_stands_in_for_another_model(run, tiny, tmp_path):
    for path, message in (
        (tmp_path / "misspelt", "misspelt does not exist"),
        (tiny("qwen3"), "model.path has different contents"),
        (run / "checkpoints/step-000001", r"Use a new run\.dir, or resume with model\.path=.*step-000002"),
    ):
        with pytest.raises(UserError, match=message):
            prepare_resume(replay_config(tmp_path, path, steps=STEPS))


def fail_on_rank_0(error, stop):
    from megarl.trainer.checkpointing import saving

    def failing(*_):
        raise error

    saving.write_manifest = failing


@pytest.mark.parametrize(
    "error", [UserError("a file is gone"), pytest.param(ValueError("a bug"), marks=pytest.mark.full)]
)
def test_a_failed_save_leaves_no_partial_folder(error, tiny, tmp_path):
    with pytest.raises(RunError, match=str(error)):
        replay(replay_config(tmp_path, tiny(), {"run.steps": 1}), 2, partial(fail_on_rank_0, error))
    assert list((tmp_path / "run/checkpoints").iterdir()) == []


@pytest.mark.full
def test_a_server_is_replaced_and_a_run_resumes_without_model_path(tiny, tmp_path):
    model, run = shutil.copytree(tiny(), tmp_path / "model"), tmp_path / "run"
    train = ["train", write_live_config(tmp_path, model), "rollout.engine=sglang"]
    with Command(*train, "run.steps=6") as command:
        command.wait_until((run / "rollouts/step-000001.jsonl").exists)
        shutil.rmtree(model)
        next(process for process in command.processes() if "megarl.engines.sglang.main" in process.cmdline()).kill()
        assert "starting another server" in command.finish(0)
    with Command(*train, "run.steps=7") as command:
        assert "resuming from" in command.finish(0)
    assert [line["rollout/logprob_gap"] < 1e-3 for line in read_jsonl(run / "metrics.jsonl")] == [True] * 7
