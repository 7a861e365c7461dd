"""What a newer megarl has stored is refused, or left alone, and is never misread or overwritten."""

import json

import pytest

from megarl import load_config
from megarl.config.load import load_evaluation_config
from megarl.core.errors import UserError
from megarl.core.records import Episode, Group, Problem, Score
from megarl.evaluation.run import evaluate
from megarl.launch.preflight import prepare_job
from megarl.tracking import run_folder, samples
from megarl.tracking.report import write_report
from tests.support.commands import write_live_config


@pytest.fixture
def folder(tmp_path):
    (folder := run_folder.RunFolder(tmp_path / "run")).path.mkdir()
    folder.rewind(None, "run: {}\n")
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.path.rglob("*")}


def test_the_report_refuses_samples_of_a_newer_format(folder):
    path = folder.samples / "step-000001.jsonl"
    samples.write_samples(path, [Group([Episode([], Score(1.0), "a response")], Problem("q", "7", ""))])
    assert "a response" in write_report([folder]).read_text()
    path.write_text(json.dumps({"format_version": samples.FORMAT_VERSION + 1, "another": "layout"}) + "\n")
    with pytest.raises(UserError, match=r"step-000001\.jsonl has format version 3.*Upgrade megarl"):
        write_report([folder])


@pytest.mark.parametrize("command", ["train", "eval", "report"])
def test_a_run_folder_of_a_newer_format_is_refused_and_left_unchanged(command, folder, tiny, tmp_path):
    config = folder.path / "config.yaml"
    config.write_text(config.read_text().replace("format version 1", "format version 2"))
    conf, held_out = write_live_config(tmp_path, tiny()), [f"data.eval={tmp_path}/train.jsonl"]
    commands = {
        "train": lambda: prepare_job(load_config(conf, [])),
        "eval": lambda: evaluate(load_evaluation_config(conf, held_out)),
        "report": lambda: write_report([folder]),
    }
    before = contents(folder)
    with pytest.raises(UserError, match=r"run has format version 2.*Upgrade megarl"):
        commands[command]()
    assert contents(folder) == before
