"""reasoning-gym's tasks as data sources, scored by their own scorers."""

import asyncio
import importlib.metadata
import inspect
import json
import pickle
import re

import pytest

from megarl.config.schema import DataConfig, RewardConfig
from megarl.core.errors import UserError
from megarl.core.records import Problem, RewardContext
from megarl.data.problems import ProblemBuilder, read_problems
from megarl.data.reading import gym_generator
from megarl.data.reading.readers import data_sources, sources_fingerprint
from megarl.rewards import gym
from megarl.rewards.built_in import gold_response, load_built_in
from megarl.rewards.scorer import open_scorer
from tests.support.commands import megarl, write_live_config
from tests.support.rewards import PROBLEM

reasoning_gym = pytest.importorskip("reasoning_gym")
CONFIG = RewardConfig(name="reasoning_gym")


def source(text, setting="data.train"):
    return data_sources(setting, f"reasoning-gym:{text}")[0]


def generate(text, setting="data.train"):
    """Return a source's problems, generated in this process to spare the start of another."""
    own = source(text, setting)
    builder = ProblemBuilder(own.name, DataConfig())
    return [builder.build(record, "row") for record in gym_generator._records(own.gym_task)]


def grade(problem, response, prompt=None):
    return load_built_in(CONFIG)(problem, response, RewardContext(prompt))


def test_a_task_is_a_source_and_the_default_reward_uses_its_scorer():
    read = read_problems(source("leg_counting?size=3&seed=2&min_animals=1&max_animals=2"), DataConfig(), True)
    own = reasoning_gym.create_dataset("leg_counting", size=3, seed=2_000_000, min_animals=1, max_animals=2)
    assert [(p.prompt, p.answer) for p in read.problems] == [(entry["question"], entry["answer"]) for entry in own]
    first = read.problems[0]
    assert (first.source, first.extra_info, read.unused_fields) == ("leg_counting", None, [])

    async def score():
        cases = [(first, f" {first.answer}\n"), (first, f"{first.answer} legs"), (PROBLEM, r"\boxed{8/2}")]
        async with open_scorer(RewardConfig(workers=1)) as scorer:
            return [await scorer.score(*case) for case in cases]

    right, partial, of_file = asyncio.run(score())
    assert (right.reward, right.correct, of_file.reward) == (1, True, 1)
    assert 0 < partial.reward == own.score_answer(f"{first.answer} legs", own[0]) and not partial.correct


def test_different_seeds_share_no_items_and_held_out_data_has_its_own_by_default():
    def questions(*arguments):
        return {problem.prompt for problem in generate(*arguments)}

    assert not questions("leg_counting?size=50&seed=1") & questions("leg_counting?size=50&seed=2")
    assert not questions("leg_counting?size=50") & questions("leg_counting?size=50", "data.eval")


def test_the_fingerprint_follows_the_options_but_not_their_order():
    texts = ["gcd?seed=1&max_value=9", "gcd?max_value=9&seed=1", "gcd?seed=2&max_value=9", "gcd?seed=1"]
    first, reordered, *others = (sources_fingerprint([source(text)]) for text in texts)
    assert first == reordered and first not in others


def test_a_list_option_keeps_its_plus_sign():
    problems = generate("basic_arithmetic?size=9&operators=['+']&allow_negation=false&allow_parentheses=false")
    assert all("+" in problem.prompt and "*" not in problem.prompt for problem in problems)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("leg_countng", "Did you mean leg_counting"),
        ("leg_counting?max_animal=3", "Did you mean max_animals"),
        ("leg_counting?max_animals=many", "max_animals=many is not valid"),
        ("leg_counting?max_animals=0", "max_animals must be"),
        ("leg_counting?size=0", "size in .* from 1 to"),
        ("leg_counting?seed=-1", "seed in .* from 0 to"),
        ("leg_counting?size", "NAME=VALUE"),
        ("basic_arithmetic?operators=[*]", "Write a list"),
        ("composite", "List each of its tasks"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(UserError, match=message):
        generate(text)


def test_a_missing_package_and_a_misspelt_prefix_are_named(monkeypatch):
    with pytest.raises(UserError, match="write reasoning-gym: in place of reasoning_gym:"):
        data_sources("data.train", "reasoning_gym:gcd?size=3")
    monkeypatch.setattr(importlib.metadata, "version", lambda name, real=importlib.metadata.version: real(f"no-{name}"))
    with pytest.raises(UserError, match="make install-reasoning-gym"):
        source("gcd")


@pytest.mark.parametrize(
    ("template", "response"),
    [
        ("{}", "<think>No.</think> {}"),
        ("{}", "So <answer>{}</answer>."),
        ("{}", "So \\boxed{{{}}}."),
        ("{} End with ####.", "So\n#### {}"),
    ],
)
def test_the_answer_is_found_in_the_usual_forms(template, response):
    (problem,) = generate("gcd?size=1")
    assert grade(problem, response.format(problem.answer), template.format(problem.prompt)) == {"score": 1}


@pytest.mark.full
def test_a_task_without_gold_answers_is_kept_and_scored():
    (problem,) = read_problems(source("graph_color?size=1"), DataConfig(), needs_answer=True).problems
    coloring = pickle.loads(problem.gym_entry)[2]["metadata"]["possible_answer"]
    assert problem.answer is None and grade(problem, json.dumps(coloring)) == {"score": 1}
    assert grade(problem, json.dumps(dict.fromkeys(coloring, 1)))["score"] < 0.1
    with pytest.raises(ValueError, match="no gold answer"):
        load_built_in(RewardConfig(name="f1"))(problem, "1", RewardContext())


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("puzzle24?", "1*1*4*6"),
        ("complex_arithmetic?", "nan"),
        ("number_sorting?min_numbers=3&max_numbers=3", "['nan', 'nan', 'nan']"),
        ("coin_flip?min_trials=3&max_trials=5&allow_at_least=false", "0"),
        ("game_of_life_halting?", "Maybe"),
    ],
)
def test_a_fixed_answer_that_a_task_s_own_scorer_accepts_earns_nothing(text, answer):
    for problem in generate(f"{text}&size=3"):
        name, settings, entry = pickle.loads(problem.gym_entry)
        assert reasoning_gym.create_dataset(name, **settings).score_answer(answer, entry) == 1
        assert (grade(problem, answer), grade(problem, problem.answer)) == ({"score": 0}, {"score": 1})


def test_a_problem_from_a_file_has_no_scorer():
    with pytest.raises(ValueError, match="not from a reasoning-gym: source"):
        grade(Problem("q", "a", "file"), "a")


@pytest.mark.parametrize("task", [*gym.EVALUATES_LITERALS, *gym.EVALUATES_FORMULAS])
def test_an_answer_cannot_run_code(task, tmp_path):
    (problem,) = generate(f"{task}?size=1")
    name, settings, entry = pickle.loads(problem.gym_entry)
    planted = tmp_path / "ran"
    answer = f"__import__('pathlib').Path('{planted}').touch()"
    assert grade(problem, answer) == {"score": 0, "unparsed_answer": 1} and not planted.exists()
    assert not gym._could_run_code(task, problem.answer) or problem.answer.isidentifier()
    assert grade(problem, problem.answer) == {"score": 1}
    reasoning_gym.create_dataset(name, **settings).score_answer(answer, entry)
    assert planted.exists()  # Without the guard, it would have run.


def test_every_scorer_that_runs_an_answer_is_guarded():
    runs = re.compile(r"(?<![\w.])(?:eval|exec)\(answer|(?:parse_expr|sympify)\(answer")
    datasets = reasoning_gym.factory.DATASETS
    found = {name for name, (kind, _) in datasets.items() if runs.search(inspect.getsource(inspect.getmodule(kind)))}
    assert found == {*gym.EVALUATES_LITERALS, *gym.EVALUATES_FORMULAS}


@pytest.mark.full
def test_every_task_generates_and_accepts_its_own_answers():
    for task in reasoning_gym.factory.DATASETS.keys() - {"composite"}:
        for problem in generate(f"{task}?size=2"):
            if problem.answer is not None:
                response = gold_response(CONFIG, problem, RewardContext(problem.prompt))
                assert grade(problem, response, problem.prompt) == {"score": 1}, task
            assert 0 <= grade(problem, "I do not know.")["score"] < 1, task


@pytest.mark.full
def test_a_task_that_draws_from_sets_gives_the_same_problems_every_time():
    first, second = (read_problems(source("ransom_note?size=20"), DataConfig(), True).problems for _ in range(2))
    assert [problem.prompt for problem in first] == [problem.prompt for problem in second]


@pytest.mark.full
def test_a_run_trains_evaluates_and_refuses_to_resume_on_other_problems(tiny, tmp_path):
    conf, task = write_live_config(tmp_path, tiny()), "reasoning-gym:chain_sum?size=6&max_terms=2"
    settings = ["reward.path=null", f"data.eval={task}", "run.steps=1"]
    megarl("train", conf, *settings, f"data.train={task}")
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["reward/errors"] == 0 and "eval/accuracy" in last
    assert "chain_sum" in megarl("eval", conf, *settings)
    assert "different contents" in megarl("train", conf, *settings, f"data.train={task}&seed=1", status=2)
