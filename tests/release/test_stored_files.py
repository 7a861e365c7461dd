"""Run folders, checkpoints, converted folders and saved rollouts that a release wrote still open and resume."""

import html

import pytest
import torch
import yaml

from megarl import load_config
from tests.release.cases import read_weights, repeat_case
from tests.release.surface import flatten
from tests.support.commands import megarl
from tests.support.tiny import read_jsonl


def test_a_stopped_run_with_a_critic_resumes_as_the_release_resumed_it(release, workspace):
    log = repeat_case(workspace, "resume_critic")
    assert "step-000003" in log
    before = read_jsonl(release / "runs/critic/metrics.jsonl")
    assert read_jsonl(workspace / "runs/critic/metrics.jsonl")[: len(before)] == before, "steps were trained again"


def test_a_fixed_layout_checkpoint_with_experts_resumes_on_saved_rollouts(release, workspace):
    repeat_case(workspace, "resume_experts")
    before = read_jsonl(release / "runs/experts/metrics.jsonl")
    assert read_jsonl(workspace / "runs/experts/metrics.jsonl")[: len(before)] == before, "steps were trained again"


@pytest.mark.full
def test_a_reshardable_checkpoint_resumes_on_another_layout(workspace):
    repeat_case(workspace, "resume_critic", "parallel.tp=2", torchrun=2)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("converted", "models/experts"),
        pytest.param("runs/critic/checkpoints/step-000003", "expected/convert_checkpoint/exported"),
        pytest.param("runs/experts/checkpoints/step-000002", "runs/experts/hf", marks=pytest.mark.full),
    ],
)
def test_a_megatron_folder_converts_bit_for_bit(source, expected, release, tmp_path):
    megarl("convert", release / source, tmp_path / "hf", "--to", "hf")
    torch.testing.assert_close(read_weights(tmp_path / "hf"), read_weights(release / expected), rtol=0, atol=0)


def test_the_report_shows_a_run_folders_metrics_and_samples(workspace):
    megarl("report", "runs/critic", "runs/experts", cwd=workspace)
    report = html.unescape((workspace / "runs/critic/report.html").read_text())
    lines = read_jsonl(workspace / "runs/critic/metrics.jsonl")
    accuracies = [f"{line['eval/accuracy']:.1%}" for line in lines if "eval/accuracy" in line]
    assert f"{accuracies[0]} → {accuracies[-1]}" in report
    samples = read_jsonl(workspace / "runs/critic/samples/step-000003.jsonl")
    assert samples[0]["messages"][0]["content"] in report


@pytest.mark.parametrize("run", ["critic", "experts"])
def test_a_run_folders_config_still_loads(run, release):
    saved = release / "runs" / run / "config.yaml"
    loaded = flatten(load_config(saved))
    for section, values in yaml.safe_load(saved.read_text()).items():
        assert {name: loaded[f"{section}.{name}"] for name in values} == values
