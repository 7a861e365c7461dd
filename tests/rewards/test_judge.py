"""The judge's verdicts, its first check and its options, against a stand-in that replies as real servers do."""

import asyncio
import json
import random
from pathlib import Path

import pytest

from megarl.config.load import load_reward_config
from megarl.core.errors import UserError
from megarl.core.records import Problem, ReasoningMarkers, RewardContext, Score
from megarl.rewards.judge import Judge
from megarl.rewards.verdicts import read_verdict
from megarl.rollout.metrics import Outcome, training_metrics
from tests.support.services import completion, judged_case, status

CASES = json.loads((Path(__file__).parents[1] / "reference/reward_cases.json").read_text())["cases"]
PROBLEM = Problem("Capital of France?", "Paris", "s")


@pytest.fixture
def judge(services):
    def ask(*overrides, response="Paris", context=None, check=False):
        config = load_reward_config(["reward.name=judge", f"reward.judge_url={services.url}/judge", *overrides])

        async def run():
            scorer = Judge(config, 1)
            try:
                return await (scorer.check() if check else scorer.score(PROBLEM, response, context))
            finally:
                await scorer.close()

        return asyncio.run(run())

    return ask


@pytest.mark.parametrize("case", [c for c in CASES if c["function"] == "judge_verdict"], ids=lambda case: case["id"])
def test_verdicts_match_the_reference_cases(case):
    """An empty reply, which the reference scores 0, has no verdict."""
    assert read_verdict(case["response"]) is (bool(case["expected_reward"]) if case["response"] else None)


VERDICTS = {
    True: [
        "**Correct**",
        "yes.",
        "Verdict: correct\nSince both name Paris.",
        "Correct - same",
        "CORRECT\r\n",
        '{"verdict": "correct"}',
        "<answer>correct</answer>",
        "The prediction is correct.",
        "It is correct because both name Paris.",
        "Both name the same city.\n\n**Final verdict:** correct",
        "No doubt remains. Therefore, the prediction is correct.",
    ],
    False: [
        "Incorrect as the reference is Paris",
        "No.",
        "Not correct",
        "Wrong.",
        "The prediction isn\u2019t correct.",
        "Correct answer: Paris. The prediction is Lyon.\n\nincorrect",
    ],
    None: [
        "Correct answer: Lisbon",
        "Correctly?",
        "Correct?",
        "Yesterday",
        "No idea",
        "correct or incorrect",
        "I cannot tell whether it is correct.",
        "The prediction is partly correct.",
        "The answer is correct, but the prediction gives another.",
        "Yes, the prediction is incorrect.",
        "Correct. Wait, Lyon is another city.\nIncorrect.",
        "Is there a difference?\nYes",
    ],
}


@pytest.mark.parametrize(("reply", "verdict"), [(reply, v) for v, replies in VERDICTS.items() for reply in replies])
def test_only_a_clear_verdict_counts(reply, verdict):
    assert read_verdict(reply) is verdict


def test_words_within_an_explanation_change_no_verdict():
    rng, words = random.Random(0), ["correct", "incorrect", "yes", "Correct.", ",", "\n", " ", "the", "**", "<think>"]
    for _ in range(1000):
        noise = "".join(rng.choices(words, k=6)) + " and so on"
        assert read_verdict(f"Incorrect {noise}") is False and read_verdict(f"Correct. {noise}") is True


REPLIES = {
    "after reasoning": (completion("<think>No, wait.</think>\n\ncorrect"), 1),
    "after reasoning that the prompt opened": (completion("Yes, wait, Lyon.</think>incorrect"), 0),
    "beside reasoning": (completion("correct", reasoning_content="No, wait."), 1),
    "cut off after the verdict": (completion("<think>Hm.</think>Correct. Both name", "length"), 1),
    "cut off with the verdict": (completion("incorrect", "length"), 0),
    "cut off in reasoning": (completion("<think>\nCorrect. Or is it", "length"), "reward.judge_max_tokens"),
    "cut off in unmarked reasoning": (completion("Yes, wait, the prediction", "length"), "reward.judge_max_tokens"),
    "cut off on a word": (completion("Let me see whether\ncorrect", "length"), "reward.judge_max_tokens"),
    "cut off with no content": (completion(None, "length", reasoning_content="Okay"), "reward.judge_max_tokens"),
    "stopped in reasoning": (completion("<think>It is correct. Correct."), "no clear verdict"),
    "refusal": (completion(None, refusal="I cannot help."), "no clear verdict"),
    "filtered": (completion("", "content_filter"), "no clear verdict"),
    "rambling": (completion("Paris is a city."), "no clear verdict: 'Paris is a city.'"),
}


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_without_a_verdict_fails_the_episode_and_is_paid_for_once(name, judge, services):
    reply, expected = REPLIES[name]
    services.faults["judge"].append(reply)
    score = judge()
    if isinstance(expected, str):
        assert (score.reward, score.status, score.extras) == (None, "error", {"no_verdict": 1})
        assert expected in score.error
    else:
        assert score == Score(expected, bool(expected), extras={"no_verdict": 0})
    assert len(services.seen["judge"]) == 1


def test_no_verdict_is_the_share_of_all_replies(judge, services):
    services.faults["judge"] += [completion("correct"), completion("Hm")]
    metrics = training_metrics([Outcome.of(judge(), []) for _ in range(2)])
    assert (metrics["reward/extra/no_verdict"], metrics["reward/mean"], metrics["reward/errors"]) == (0.5, 1, 1)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (completion("correct"), 'calls "Neptune" correct'),
        (completion("incorrect"), 'calls "Mercury" incorrect'),
        (completion(None, "length"), "Raise reward.judge_max_tokens"),
        (completion("Hello!"), "no clear verdict: 'Hello!'"),
    ],
)
def test_the_first_check_refuses_a_judge_that_cannot_tell_right_from_wrong(reply, message, judge, services):
    judge(check=True)
    services.flaky["judge"] = lambda number: reply
    with pytest.raises(UserError, match=message):
        judge(check=True)


def test_options_add_and_remove_fields_and_a_400_names_them(judge, services):
    services.faults["judge"].append(status(400, "Unsupported parameter: 'max_tokens'"))
    with pytest.raises(UserError, match=r"Unsupported parameter.*temperature, max_tokens. reward.judge_options"):
        judge(check=True)
    options = [
        "reward.judge_options={max_tokens: null, max_completion_tokens: 900, chat_template_kwargs: {thinking: false}}",
        "reward.judge_options.temperature=null",
    ]
    judge(*options, check=True)
    services.faults["judge"].append(completion("", "length"))
    assert "Raise reward.judge_options.max_completion_tokens" in judge(*options).error
    expected = {"model": "default", "max_completion_tokens": 900, "chat_template_kwargs": {"thinking": False}}
    assert [request["body"] | {"messages": 0} for request in services.seen["judge"][1:]] == [
        expected | {"messages": 0}
    ] * 3


@pytest.mark.parametrize(
    ("response", "context", "prediction"),
    [
        ("<think>Paris or <answer>Nice</answer></think> Lyon", None, "Lyon"),
        ("<think><answer>Paris</answer>", None, None),
        ("It may be Paris", RewardContext(reasoning=ReasoningMarkers(is_opened_by_prompt=True)), None),
        ("[R]Paris[/R]Lyon", RewardContext(reasoning=ReasoningMarkers("[R]", "[/R]")), "Lyon"),
        ("<think>Paris", RewardContext(reasoning=None), "<think>Paris"),
    ],
)
def test_the_judge_never_sees_the_policys_reasoning(response, context, prediction, judge, services):
    score = judge(response=response, context=context)
    sent = [judged_case(request["body"])["prediction"] for request in services.seen["judge"]]
    assert sent == [prediction] if prediction else (sent, score) == ([], Score(0.0))
