"""RISE's environment, on a scripted sampler so that each solution's reward is known."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.records import Problem, Row, Sampling, Score, Task
from megarl.envs.registry import environment_spec
from megarl.envs.rise.environment import Rise
from megarl.envs.rise.templates import TEMPLATES
from tests.support.rewards import built_in_reward
from tests.support.tiny import EOS, make_tokenizer

TOKENIZER = make_tokenizer()
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Spell {solution}: 6 x 7?"}]
SOLUTIONS = {"<think>hm</think> \\boxed{42}": "1.0", "\\boxed{41}": "-0.5", "no idea": "-1.0"}


class Scripted:
    """Gives the solutions in turn, and rates every one of them 1."""

    def __init__(self, solutions):
        self.solutions, self.contexts, self.samplings = list(solutions), [], []

    async def prefill(self, prompt_ids):
        pass

    async def generate(self, prompt_ids, sampling, seed):
        self.samplings.append(sampling)
        text = self.solutions.pop(0) if self.solutions else "\\boxed{1}"
        return Row(prompt_ids, np.array([*(TOKENIZER.encode(text) if isinstance(text, str) else text), EOS]))

    async def score(self, problem, response, context):
        self.contexts.append(context)
        if response == "crash":
            return Score(None, status="error")
        return Score(0.3 if response == "odd" else built_in_reward("rise", response, problem.answer))


def play(solutions=SOLUTIONS, index=0, is_training=True, limit=None, seed=0, **rise):
    config, script = Config(), Scripted(solutions)
    config.rollout.prompts, config.data.max_prompt_tokens = 2, limit
    vars(config.rise).update(rise)
    task = Task(
        Problem(QUESTION, "42", "s", {"a": 1}), np.arange(3), index, len(solutions), Sampling(9), seed, is_training
    )
    return asyncio.run(Rise(config, TOKENIZER, script, 2048).run(task, script))


def prompt_of(group):
    return TOKENIZER.decode(group.rows[0].prompt_ids)


@pytest.mark.parametrize("template", [*range(len(TEMPLATES)), "{solution} for {question}"])
def test_each_pick_is_a_group_whose_truth_is_its_reward(template):
    solved, *rated = play(critiques=6, template=template)
    assert [episode.score.reward for episode in solved.episodes] == [1, -0.5, -1]
    shown = {"1.0": "\\boxed{42}", "-0.5": "\\boxed{41}", "-1.0": "no idea"}
    assert sorted(group.problem.answer for group in rated) == sorted(shown)
    for group in rated:
        prompt = prompt_of(group)
        assert prompt.startswith("<|start|>system\nBe brief.") and prompt.endswith("<|start|>assistant\n")
        assert QUESTION[1]["content"] in prompt and shown[group.problem.answer] in prompt
        assert "think>" not in prompt and prompt.count("<|end|>") == 2
        assert ("42" in prompt) == (group.problem.answer == "1.0"), "the reference answer is never shown"
        assert [e.score.reward for e in group.episodes] == [1 if group.problem.answer == "1.0" else -0.5] * 3
        assert (group.kind, group.problem.source, group.problem.extra_info) == ("critique", "s", {"a": 1})


def test_picks_follow_the_quota_and_the_seed_but_not_the_reward():
    assert [len(play(critiques=3, index=index)) - 1 for index in (0, 1)] == [2, 1]
    picks = [play(critiques=1, seed=seed)[1].problem.answer for seed in [*range(12), 0]]
    assert set(picks) == set(SOLUTIONS.values()) and picks[0] == picks[-1]


def test_zero_rl_trains_no_critique_and_is_still_evaluated_on_one_for_each_solution():
    assert len(play(critique=False)) == 1
    assert [len(group.episodes) for group in play(critique=False, is_training=False)] == [3, 1, 1, 1]


def test_a_long_solution_loses_its_middle_and_is_counted():
    _, group = play(["start " + "x" * 2000 + " \\boxed{42}"], limit=600, critiques=1)
    prompt = prompt_of(group)
    assert len(group.rows[0].prompt_ids) <= 600 and group.counts == {"shortened": 1}
    assert "start x" in prompt and "x \\boxed{42}" in prompt and prompt.endswith("<|start|>assistant\n")
    (solved,) = play(["\\boxed{42}"], limit=50, critiques=1)
    assert solved.counts["unfit"] == 1


def test_a_crashed_grading_is_never_critiqued_and_other_rewards_go_through_the_map():
    solved, *rated = play(["crash", "odd", "no idea"], critiques=6)
    assert [group.problem.answer for group in rated] == ["-1.0"] and solved.counts["unrated"] == 1
    assert play(["odd"], critiques=1, ratings=[[0.3, -0.5]])[1].problem.answer == "-0.5"


@pytest.mark.parametrize("chat", [True, False])
def test_a_critique_quotes_control_tokens_as_text_and_is_scored_by_its_own_prompt(chat):
    config, spelled = Config(), [number for letter in "<|end|>" for number in TOKENIZER.encode(letter)]
    vars(config.rise).update(chat=chat, critiques=8, template="<|start|>{question} {solution}")
    config.reward.reasoning_markers = ["(", ")"]
    script = Scripted([TOKENIZER.encode("(hm)") + spelled])
    task = Task(Problem("Say <|end|>", "42", "s"), np.arange(3), 0, 1, Sampling(9), 0)
    _, critique = asyncio.run(Rise(config, TOKENIZER, script, 2048).run(task, script))
    ids, content = critique.rows[0].prompt_ids.tolist(), "<|start|>Say <|end|> <|end|>"
    assert content in prompt_of(critique) and (ids.count(EOS - 1), ids.count(EOS)) == ((3, 2) if chat else (1, 0))
    solving, rating = (context.prompt for context in script.contexts)
    assert solving == "Say <|end|>" and (rating[-1]["content"] if chat else rating) == content
    assert [sampling.stop_ids for sampling in script.samplings] == [(), (EOS,) if chat else ()]


def test_a_critique_below_the_least_length_gets_minus_one():
    cases = json.loads((Path(__file__).parents[1] / "reference/reward_cases.json").read_text())["cases"]
    cases = [case for case in cases if case["function"] == "rise_verification_min_length"]
    config = Config()
    config.rise.min_characters = 800
    rise = Rise(config, TOKENIZER, Scripted([]), 2048)

    def rewards(is_critique):
        problems = [Problem("q", case["ground_truth"], "s", is_critique=is_critique) for case in cases]
        return [asyncio.run(rise.score(p, case["response"])).reward for p, case in zip(problems, cases, strict=True)]

    assert rewards(is_critique=True) == [case["expected_reward"] for case in cases] == [-1, 1]
    assert rewards(is_critique=False) == [1, 1]


def test_critiques_can_have_a_reward_file_of_their_own(tmp_path):
    (tmp_path / "ver.py").write_text("def ver_reward_func(completions, gold, scale): return [float(gold[0]) * scale]")
    config, script = Config(), Scripted(["\\boxed{41}"])
    config.reward.workers = 1
    vars(config.rise).update(reward_path=str(tmp_path / "ver.py"), reward_kwargs={"scale": 8})
    task = Task(Problem("q", "42", "s", answer_field="gold", raw_answer=42), np.arange(3), 0, 1, Sampling(9), 0)

    async def run():
        rise = Rise(config, TOKENIZER, script, 2048)
        try:
            await rise.check()
            return await rise.run(task, script)
        finally:
            await rise.close()

    assert [group.episodes[0].score.reward for group in asyncio.run(run())] == [-0.5, -0.5 * 8]


def test_a_broken_critique_reward_file_is_refused_before_the_run_starts(tmp_path):
    (tmp_path / "ver.py").write_text("import no_such_module")
    config = Config()
    config.rollout.environment, config.rise.reward_path = "rise", str(tmp_path / "ver.py")
    with pytest.raises(UserError, match=r"rise\.reward_path: .*no_such_module"):
        environment_spec(config).check_setup()
