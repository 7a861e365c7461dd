"""Which checkpoints are kept when metrics.jsonl or a checkpoint is damaged."""

import json
import os

import pytest

from megarl.checkpoint import manifest
from megarl.config.schema import CheckpointConfig
from megarl.core.files import by_step, step_name
from megarl.tracking.run_folder import RunFolder
from megarl.trainer.checkpointing.retention import Retention
from tests.support.checkpoints import as_version_1, flip_bit
from tests.support.equality import replay_config
from tests.support.ranks import replay
from tests.support.tiny import ragged_rows, read_jsonl

STEPS = [ragged_rows(seed) for seed in range(4)]
FIRST_IS_BEST = {"checkpoint.keep": 1, "checkpoint.best_metric": "train/updates", "checkpoint.best_mode": "min"}


def kept(run):
    return list(by_step(run / "checkpoints"))


@pytest.mark.parametrize(("version", "expected"), [(2, [1, 4]), pytest.param(1, [1, 2, 3, 4], marks=pytest.mark.full)])
def test_the_best_checkpoint_outlives_its_line_of_metrics(version, expected, tiny, tmp_path):
    """Of version 1 nothing is then known, so all are kept, and a later step can be the best of those that are known."""
    run = tmp_path / "run"
    replay(replay_config(tmp_path, tiny(), FIRST_IS_BEST | {"run.steps": 2}, STEPS))
    if version == 1:
        as_version_1(run)
    (run / "metrics.jsonl").write_text('{"step": 1, "rew')
    replay(replay_config(tmp_path, tiny(), FIRST_IS_BEST | {"run.save_every": 1}, STEPS))
    assert kept(run) == expected


def test_a_checkpoint_gains_an_evaluation_that_comes_after_its_save(tiny, tmp_path):
    replay(replay_config(tmp_path, tiny(), {"run.steps": 1}, STEPS))
    (folder := RunFolder(tmp_path / "run")).metrics.extend(1, {"eval/accuracy": 0.75})
    replay(replay_config(tmp_path, tiny(), {"run.steps": 2}, STEPS))
    assert manifest.read_manifest(folder.checkpoints / "step-000001")["metrics"] == folder.metrics.read()[0]
    assert folder.metrics.read()[0]["eval/accuracy"] == 0.75


class Run:
    """Checkpoints with one small shard each, which is all that pruning looks at."""

    def __init__(self, path, **settings):
        self.folder, self.notices = RunFolder(path), []
        self.retention = Retention(self.folder, CheckpointConfig(**settings), self.notices.append)

    def write(self, step, score=0):
        (path := self.folder.checkpoints / step_name(step)).mkdir(parents=True)
        (path / "__0_0.distcp").write_bytes(b"tensors")
        manifest.write_manifest(path, {"inputs": {}, "metrics": {"step": step, "time/step": 1, "reward/mean": score}})
        return path

    def save(self, step, score=0):
        self.retention.mark_intact(path := self.write(step, score))
        self.retention.prune()
        return path


def test_a_corrupt_checkpoint_from_before_the_resume_does_not_count_as_kept(tmp_path):
    run = Run(tmp_path, keep=3)
    paths = [run.write(step) for step in (1, 2, 3)]
    flip_bit(paths[1] / "__0_0.distcp")
    run.save(4)
    assert kept(tmp_path) == [1, 2, 3, 4]
    run.save(5)
    assert kept(tmp_path) == [2, 3, 4, 5]
    assert ["step-000002" in notice.text for notice in run.notices] == [True]


def test_a_checkpoint_that_is_overwritten_during_the_run_does_not_count_either(tmp_path):
    run = Run(tmp_path, keep=2)
    run.save(1)
    flip_bit(shard := run.save(2) / "__0_0.distcp")
    os.utime(shard, (1, 1))
    run.save(3)
    assert kept(tmp_path) == [1, 2, 3]


def test_a_version_1_checkpoint_is_ranked_by_its_line_and_kept_if_that_is_lost(tmp_path):
    run = Run(tmp_path, keep=1, best_metric="reward/mean")
    for step in (1, 2, 3):
        run.write(step)
    as_version_1(tmp_path)
    for step, score in ((2, 0.1), (3, 0.9)):
        run.folder.metrics.append(step, {"time/step": 1, "reward/mean": score})
    run.save(4, 0.5)
    assert kept(tmp_path) == [1, 3, 4] and "step-000001, since its metrics are lost" in run.notices[0].text


def test_a_corrupt_best_gives_way_to_the_next_best(tmp_path):
    run = Run(tmp_path, keep=1, best_metric="reward/mean")
    paths = [run.write(step, score) for step, score in ((1, 0.5), (2, 0.9), (3, 0.1))]
    flip_bit(paths[1] / "__0_0.distcp")
    run.save(4, 0.2)
    assert kept(tmp_path) == [1, 2, 4]
    run.folder.metrics.append(5, {"reward/mean": 0.6})
    assert run.retention.is_best(5)


def test_a_checkpoint_that_is_still_being_written_can_be_the_best(tmp_path):
    run = Run(tmp_path, best_metric="reward/mean")
    run.save(1, 0.1)
    for step, score in ((2, 0.9), (3, 0.5)):
        run.folder.metrics.append(step, {"reward/mean": score})
    assert run.retention.is_best(3) and not run.retention.is_best(3, being_written=2)


def test_pruning_reads_an_older_checkpoint_once_and_its_own_never(tmp_path, monkeypatch):
    run, verified = Run(tmp_path, keep=2, best_metric="reward/mean"), []
    best = run.write(1, score=1)
    monkeypatch.setattr("megarl.trainer.checkpointing.retention.verify_contents", verified.append)
    for step in range(2, 9):
        run.save(step)
    assert (kept(tmp_path), verified) == ([1, 7, 8], [best])


def test_metrics_that_are_cut_short_during_a_run_cost_only_their_own_lines(tmp_path):
    folder = RunFolder(tmp_path)
    folder.rewind(None, "")
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1}) + '\n{"step": 2, "rew')
    folder.metrics.append(3, {"reward/mean": 1})
    folder.metrics.extend(3, {"eval/accuracy": 0.5})
    intact = [{"step": 1}, {"step": 3, "reward/mean": 1, "eval/accuracy": 0.5}]
    assert folder.metrics.scan() == (intact, [2])
    aside = folder.rewind(3, "")
    assert (
        read_jsonl(tmp_path / "metrics.jsonl") == intact and '"rew\n' in (aside / "damaged-metrics.jsonl").read_text()
    )
