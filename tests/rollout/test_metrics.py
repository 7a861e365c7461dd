"""The metrics of a rollout and of an evaluation."""

import io
import math

import pytest

from megarl import Score
from megarl.core.records import StepDone
from megarl.rollout.metrics import Outcome, evaluation_metrics, most_common_failure, training_metrics
from megarl.tracking.charts import arrange
from megarl.tracking.terminal import Terminal


@pytest.mark.parametrize(("size", "shown"), [(5e307, "1.250e+308"), (1e200, "2.500e+200"), (1e-200, "2.500e-200")])
def test_metrics_of_extreme_rewards(size, shown):
    metrics = training_metrics([Outcome.of(Score(size * factor), []) for factor in (2, 3)])
    assert math.isclose(metrics["reward/mean"], 2.5 * size) and math.isclose(metrics["reward/std"], 0.5 * size)
    Terminal(screen := io.StringIO()).show(StepDone(1, 1, metrics))
    assert f"reward {shown} " in screen.getvalue()


def test_a_built_in_rewards_flag_is_a_share_of_all_scored_episodes():
    scores = [Score(0.0, extras={"no_answer": 1, "own": 3}), Score(1.0), Score(None)]
    metrics = training_metrics([Outcome.of(score, []) for score in scores])
    assert (metrics["reward/extra/no_answer"], metrics["reward/extra/own"]) == (0.5, 3)


def test_sources_with_slashes_keep_metrics_of_their_own():
    rewards = {"gsm8k/test": 1.0, "math/test": 0.0, "math": 0.5, "math/accuracy": 0.25}
    metrics = evaluation_metrics([Outcome.of(Score(r, r == 1), [], source=name) for name, r in rewards.items()])
    assert {name: metrics[f"eval/source/{name}/reward"] for name in rewards} == rewards
    accuracy, _ = arrange(metrics)["Tasks and sources"]
    assert accuracy.members == {f"eval/source/{name}/accuracy": name for name in rewards}


def test_the_most_common_failure_is_never_empty():
    scores = [Score(1.0), Score(None, error="rare"), Score(None), Score(None)]
    assert "no reward" in most_common_failure([Outcome.of(score, []) for score in scores])
    assert most_common_failure([Outcome.of(Score(1.0), [])]) == ""
