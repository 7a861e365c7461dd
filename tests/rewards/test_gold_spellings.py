"""Every gold answer of the sample data, in other right spellings and in near misses."""

import random

import pytest

from megarl.config.schema import RewardConfig
from megarl.core.records import Problem, RewardContext
from megarl.rewards.built_in import load_built_in
from tests.support import spellings

SAMPLES = [pytest.param(24, id="sample"), pytest.param(1, id="all", marks=pytest.mark.full)]


def graded(folder, rewrite, stride, seed=0):
    """Return the cases that `math` accepts, and those that it rejects."""
    reward, accepted, rejected = load_built_in(RewardConfig()), [], []
    for original in spellings.math_golds(folder)[::stride]:
        for kind, gold, answer in rewrite(original, random.Random(f"{seed} {original}")):
            result = reward(Problem("", gold, ""), f"So we get \\boxed{{{answer}}}.", RewardContext())
            (accepted if result["score"] else rejected).append((kind, gold, answer))
    return accepted, rejected


@pytest.mark.parametrize("stride", SAMPLES)
def test_right_spellings_are_accepted(sample_data, stride):
    accepted, rejected = graded(sample_data, spellings.right_spellings, stride)
    assert {"fraction", "decimal", "power of ten", "percentage", "units", "spacing"} <= {case[0] for case in accepted}
    assert len(rejected) <= 0.005 * len(accepted + rejected), rejected


@pytest.mark.parametrize("stride", SAMPLES)
def test_no_near_miss_is_accepted(sample_data, stride):
    accepted, rejected = graded(sample_data, spellings.near_misses, stride)
    assert accepted == []
    assert {"exponent", "sign", "variable", "unit", "hedge"} <= {case[0] for case in rejected}


def test_exact_match_on_every_short_answer(sample_data):
    reward, rng = load_built_in(RewardConfig(name="exact_match")), random.Random(0)

    def score(gold, answer):
        return reward(Problem("", gold, ""), f"<answer>{answer}</answer>", RewardContext())

    golds = spellings.question_golds(sample_data)
    assert len(golds) > 500
    assert [(gold, text) for gold in golds for text in spellings.right_phrases(gold) if not score(gold, text)] == []
    assert [(gold, text) for gold in golds for text in spellings.wrong_phrases(gold, rng) if score(gold, text)] == []
