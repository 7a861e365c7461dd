"""The trial run of `megarl doctor --run`."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from megarl.launch.machine_checks.trial import GPU_GAP, StageFailed, Trial
from tests.support import oracle
from tests.support.commands import megarl
from tests.support.tiny import read_jsonl

STAGES = ["start", "train", "push", "save", "resume"]
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine without a GPU")


def lines_of(output):
    return {line[:20].strip(): line[20:] for line in output.splitlines()}


def steps(**changes):
    """Three good lines of metrics, with changes to the one of step 2 or 3."""
    lines = [{"step": n, "train/grad_norm": 1.0, "train/updates": n, "rollout/logprob_gap": 0.01} for n in (1, 2, 3)]
    return [line | changes.get(f"step_{line['step']}", {}) for line in lines]


@pytest.mark.parametrize(
    ("lines", "has_same_weights", "stage"),
    [
        (steps(step_2={"train/grad_norm": 0.0}), True, "train"),
        (steps(step_2={"train/grad_norm": None}), True, "train"),
        (steps(step_1={"rollout/logprob_gap": None}), True, "train"),
        (steps(step_2={"rollout/logprob_gap": 0.2}), True, "push"),
        (steps(step_3={"rollout/logprob_gap": 0.2}), True, "resume"),
        (steps(step_3={"train/updates": 1}), True, "resume"),
        (steps(), False, "resume"),
    ],
)
def test_a_trial_that_ends_well_with_a_wrong_result_fails(lines, has_same_weights, stage, tmp_path):
    passed = []
    trial = Trial(tmp_path, True, lambda name, _: passed.append(name))
    with pytest.raises(StageFailed, match=f"stage `{stage}`"):
        trial.check_training(lines[:2])
        trial.check_resume(lines[:2], lines, has_same_weights)
    assert stage not in passed


@pytest.mark.full
@without_gpu
def test_the_trial_would_notice_servers_that_kept_their_weights(tmp_path):
    Trial(tmp_path, False, print).run()
    rows = read_jsonl(tmp_path / "run/rollouts/step-000002.jsonl")
    stale = oracle.load_hf(tmp_path / "model").requires_grad_(False)
    gaps = [oracle.score(stale, row["prompt_ids"], row["output_ids"])[0].numpy() - row["logprobs"] for row in rows]
    assert np.abs(np.concatenate(gaps)).mean() > 4 * GPU_GAP


def assert_trial_passes(where):
    before = set(Path(os.environ.get("TMPDIR", "/tmp")).glob("megarl-doctor-*"))
    lines = lines_of(megarl("doctor", "--run"))
    assert where in lines["trial"] and all(lines[f"trial: {stage}"].startswith("passed: ") for stage in STAGES)
    assert set(Path(os.environ.get("TMPDIR", "/tmp")).glob("megarl-doctor-*")) <= before


@pytest.mark.full
@pytest.mark.xdist_group("trial")
@without_gpu
def test_the_trial_on_a_cpu():
    assert_trial_passes("on the CPU")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_trial_on_gpus():
    assert_trial_passes(f"on {torch.cuda.device_count()} GPU(s)")


@pytest.mark.xdist_group("trial")
def test_a_trial_that_fails_names_the_stage_and_keeps_the_logs(tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/__init__.py").write_text("raise ImportError('a broken installation')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    output = megarl("doctor", "--run", environment={"PYTHONPATH": path}, status=1)
    folder = Path(re.search(r"logs are kept in (.*)", output)[1])
    assert "stage `start`" in output and "a broken installation" in output and "passed" not in output
    assert "a broken installation" in (folder / "run/logs/sglang-0.log").read_text()
    shutil.rmtree(folder)
