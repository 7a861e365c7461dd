"""Warnings that a run is going wrong."""

import pytest

from megarl.tracking.symptoms import symptoms
from tests.tracking.histories import steps


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"reward/constant_groups": 1}, "equal rewards"),
        ({"reward/constant_groups": 1, "reward/failed": 1}, "failures"),
        ({"reward/std": 1e-200}, "tiny rewards"),
        ({"rollout/truncated": 0.7}, "cut off"),
        ({"rollout/logprob_gap": 0.03}, "log-prob gap"),
        ({"train/entropy": 0.05}, "entropy"),
        ({"reward/failed": 0.2}, "failures"),
    ],
)
def test_each_symptom_is_named_only_once_it_shows(changes, name):
    lines = steps(changes)
    assert [list(symptoms(lines[:end])) for end in (1, 2, 6, 9)] == [[], [], [], [name]]


@pytest.mark.parametrize(("length", "accuracy", "warns"), [(8, 0.1, False), (8, 0, True), (500, 0.1, True)])
def test_short_completions_that_are_right_may_be_cut_off(length, accuracy, warns):
    assert (
        bool(symptoms(steps({"rollout/truncated": 1, "rollout/length": length, "reward/accuracy": accuracy}))) == warns
    )
