"""`megarl eval` and its scores."""

import asyncio
import itertools
import json
from statistics import fmean

import pytest

from megarl.checkpoint.model_folder import open_model
from megarl.cli.convert import convert
from megarl.config.schema import Config, RewardConfig
from megarl.core.records import Episode, Group, Problem, Score
from megarl.evaluation.scores import Response, benchmark_scores, pass_at, problem_scores
from megarl.evaluation.voting import read_votes
from tests.support.commands import ROOT, megarl
from tests.support.tiny import read_jsonl, write_jsonl

# Stands in for a model that can count: a tiny random one never boxes anything.
SCRIPTED = """
from dataclasses import replace
from megarl.envs.rise.environment import Rise

class Scripted(Rise):
    async def play(self, task, sampler, seed):
        episode = await super().play(task, sampler, seed)
        if task.problem.is_critique:
            text = "\\\\boxed{1}" if task.problem.answer == "1.0" else "\\\\boxed{-0.5}"
        else:
            text = task.problem.extra_info["says"].pop()
        return replace(episode, text=text, score=await self.score(task.problem, text))
"""


def test_pass_at_k_is_the_mean_over_all_subsets():
    responses = [Response(n < 2, n) for n in range(6)]
    for k in range(1, 7):
        subsets = itertools.combinations(responses, k)
        assert pass_at(k, responses) == pytest.approx(fmean(any(r.correct for r in subset) for subset in subsets))


def test_voting_and_ties():
    right, wrong = Response(True, 0, True, True), Response(False, 1, False, True)
    scores = problem_scores([right] * 2 + [wrong] * 3 + [Response(False, None, True, False)] * 5)
    assert (scores["majority@10"], scores["weighted@10"], scores["self-verification"]) == (0, 1, 0.5)
    assert problem_scores([right, wrong])["majority@2"] == 0.5
    assert problem_scores([Response(False, None)] * 2) == {"mean@2": 0, "pass@2": 0, "majority@2": 0}


def test_standard_errors_are_over_problems():
    scores = benchmark_scores([[Response(correct, 0)] for correct in (True, True, False, False)])
    assert scores == {"mean@1": {"value": 0.5, "error": pytest.approx((1 / 3 / 4) ** 0.5)}}


def test_balanced_verification_weighs_each_due_rating_alike():
    def rated(due, hits, misses):
        return [[Response(due == "1", 0, True, hit, due)] for hit in [True] * hits + [False] * misses]

    always_approves = benchmark_scores(rated("1", 9, 0) + rated("0", 0, 1))
    assert (always_approves["self-verification"]["value"], always_approves["balanced-verification"]["value"]) == (
        0.9,
        0.5,
    )
    score = benchmark_scores(rated("1", 800, 200) + rated("0", 60, 40))["balanced-verification"]
    two_binomials = (0.8 * 0.2 / 1000 + 0.6 * 0.4 / 100) ** 0.5 / 2
    assert score == pytest.approx({"value": 0.7, "error": two_binomials}, rel=1e-3)


def test_a_megatron_folder_on_two_benchmarks(tiny, tmp_path):
    def problem(*answers):
        return {"prompt": "?", "answer": "1/2", "extra_info": {"says": [f"\\boxed{{{a}}}" for a in answers]}}

    convert(str(tiny()), tmp_path / "model", "megatron")
    write_jsonl(tmp_path / "easy.jsonl", [problem("0.5", "\\frac12", "3", "4"), problem("2", "3", "4", "5")])
    write_jsonl(tmp_path / "hard.jsonl", [problem("0.5", "3", "6/2", "4")])
    (tmp_path / "scripted.py").write_text(SCRIPTED)
    settings = [f"model.path={tmp_path}/model", f"data.eval=[{tmp_path}/easy.jsonl,{tmp_path}/hard.jsonl]"]
    settings += ["reward.name=rise", f"rollout.environment={tmp_path}/scripted.py:Scripted", "reward.workers=1"]
    settings += ["rise.template={question}{solution}", "eval.samples=4", f"run.dir={tmp_path}/run"]
    # An earlier evaluation is neither read nor overwritten, so even one from a newer megarl does no harm.
    earlier = write_jsonl(tmp_path / "run/eval/1/results.json", [{"format_version": 99}])
    output = megarl("eval", ROOT / "conf/quickstart.yaml", *settings)
    assert "25.0 ± 25.0" in output and read_jsonl(earlier) == [{"format_version": 99}]

    stored = json.loads((tmp_path / "run/eval/2/results.json").read_text())
    assert stored["format_version"] == 1
    results = stored["benchmarks"]
    easy, hard = ({name: s["value"] for name, s in results[b]["scores"].items()} for b in ("easy", "hard"))
    assert (easy["mean@4"], easy["pass@4"], easy["majority@4"], easy["self-verification"]) == (0.25, 0.5, 0.5, 1)
    assert (hard["pass@2"], hard["majority@4"], hard["weighted@4"]) == (0.5, 0, 0)
    kept = read_jsonl(tmp_path / "run/eval/2/responses.jsonl")[2]["responses"]
    assert [r["critique"] for r in kept if r["correct"]] == ["\\boxed{1}"] and len(kept) == 4


def votes(tiny, prompt, texts, **reward):
    episodes = [Episode([], Score(0.0), text) for text in texts]
    config = Config(reward=RewardConfig(workers=1, **reward))
    tokenizer = open_model(str(tiny()), "model.path").load_tokenizer()
    (responses,) = asyncio.run(read_votes(config, tokenizer, [("", [Group(episodes, Problem(prompt, "1", "set"))])]))
    return [response.answer for response in responses]


def test_a_response_votes_for_the_answer_that_the_reward_reads(tiny):
    texts = ["So.\n#### 0.5", "#### 1/2", "<think>\\boxed{0.5}</think>#### 3", "<think>\\boxed{3}", "I cannot tell."]
    assert votes(tiny, 'Put the result after "####".', texts) == [0, 0, 1, None, None]


@pytest.mark.full
def test_choices_vote_by_their_letter(tiny):
    texts = ["The answer is (B).", "\\boxed{B}", "Answer: A", "A", "A or B"]
    assert votes(tiny, "Which?", texts, name="choice") == [0, 0, 1, 1, None]
