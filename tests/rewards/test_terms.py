"""`reward.terms`: the weighted sum, what counts as correct, and the checks of a term's settings."""

import asyncio
import json

import pytest
import yaml

from megarl.config.load import load_config, load_reward_config
from megarl.config.show import to_yaml
from megarl.core.errors import UserError
from megarl.core.records import Problem, RewardContext, Score
from megarl.envs.preview import Preview
from megarl.envs.rise.spec import critique_reward_config
from megarl.rewards.built_in import wrong_answer_reward
from megarl.rewards.scorer import check_reward, open_scorer
from megarl.rollout.data_checks import check_sample
from tests.support.commands import megarl, write_live_config
from tests.support.rewards import PROBLEM
from tests.support.tiny import write_jsonl

LENGTH = """
import time

def reward_func(solution_str, scale=1):
    if solution_str == "hang":
        time.sleep(60)
    return {"score": scale * len(solution_str) / (solution_str != "fail"), "letters": len(solution_str)}
"""


def terms(*others, **named):
    return load_reward_config([f"reward.terms={json.dumps(named)}", *others])


def score_all(config, responses):
    async def run():
        async with open_scorer(config) as scorer:
            return [await scorer.score(PROBLEM, response) for response in responses]

    return asyncio.run(run())


def test_the_reward_is_the_weighted_sum_and_a_failed_term_fails_the_episode(write):
    length = {"path": write(LENGTH), "weight": -0.25, "kwargs": {"scale": 2}, "timeout_seconds": 1, "timeout_reward": 8}
    config = terms("reward.workers=1", answer={"name": "exact_match", "weight": 2}, length=length)
    right, wrong, failed, hung = score_all(config, ["4", "five", "fail", "hang"])
    assert right == Score(1.5, True, extras={"term/answer": 1, "term/length": 2, "length.letters": 1})
    assert wrong == Score(-2, False, extras={"term/answer": 0, "term/length": 8, "length.letters": 4})
    assert failed.reward is None and failed.error.startswith("reward.terms.length: ZeroDivisionError")
    assert hung == Score(-2, False, "timeout", extras={"term/answer": 0, "term/length": 8})


def test_a_term_without_weight_is_only_logged(write):
    config = terms("reward.workers=1", answer={"name": "exact_match"}, length={"path": write(LENGTH), "weight": 0})
    right, failed = score_all(config, ["4", "fail"])
    assert (right.reward, right.extras["term/length"]) == (1, 1)
    assert failed == Score(0, extras={"term/answer": 0})


def test_the_heaviest_terms_or_the_named_one_decide_what_is_correct():
    named = {"a": {}, "b": {"weight": 0.5}, "c": {"weight": "1"}}
    assert [part.name for part in terms(**named).deciding_parts] == ["a", "c"]
    assert [part.name for part in terms("reward.correct_term=b", **named).deciding_parts] == ["b"]


def test_a_term_takes_missing_settings_from_the_section_and_null_removes_it(monkeypatch):
    monkeypatch.setenv("JUDGE_URL", "http://127.0.0.1:1/v1")
    overrides = ["reward.timeout_seconds=3", "reward.terms.b.timeout_seconds=5", "reward.terms.c=null"]
    config = terms(*overrides, a={"name": "judge"}, b={"name": "rise", "weight": 4}, c={})
    assert [part.config.timeout_seconds for part in config.parts] == [3, 5]
    assert config.parts[0].config.judge_url == "http://127.0.0.1:1/v1"
    assert wrong_answer_reward(config) == -2
    assert config.needs_answers and not terms(a={"path": "a.py"}).needs_answers


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("terms.a.wieght=2", "Did you mean reward.terms.a.weight"),
        ("terms.a.name=mth", r"reward.terms.a.name must be .* Did you mean math\?"),
        ("terms.a.weight=heavy", "reward.terms.a.weight must be a number"),
        ("terms.a.weight=.nan", "reward.terms.a.weight must be a number"),
        ("terms.a.workers=0", "reward.terms.a.workers must be at least 1"),
        ("terms.a.truncated=zero", "Set reward.truncated"),
        ("terms.b=b.py", "reward.terms.b must be a mapping"),
        ("terms.a/b.weight=1", "only letters"),
        ("terms.a.path=a.py:score", "reward.terms.a.function=score"),
        ("terms.a.function=score", "Set reward.terms.a.path"),
        ("terms.a.name=judge", "reward.terms.a.name=judge needs JUDGE_URL"),
        ("terms.a.judge_url=localhost", "reward.terms.a.judge_url must be a full URL"),
        ("terms.f1.weight=2", "scored by math. Set reward.terms.f1.name=f1"),
        ("path=a.py", "Move them into a term"),
        ("correct_term=b", "Did you mean a"),
    ],
)
def test_mistakes_name_the_term(override, message):
    with pytest.raises(UserError, match=message):
        terms(f"reward.{override}", a={})


def test_adding_a_term_does_not_silently_drop_the_named_reward():
    with pytest.raises(UserError, match=r"Set reward\.terms\.answer\.name=code to keep it"):
        terms("reward.name=code", style={"path": "a.py"})
    assert terms("reward.name=code", answer={}, style={"path": "a.py"}).built_in_names == {"code"}


def test_a_file_that_does_not_load_names_its_term(tmp_path):
    with pytest.raises(UserError, match=r"reward\.terms\.style\.path"):
        asyncio.run(check_reward(terms(style={"path": str(tmp_path / "absent.py")})))


def test_secrets_in_a_term_are_not_saved(tmp_path):
    term = {
        "path": "a.py",
        "kwargs": {"api_key": "first-value"},
        "judge_url": "https://me:second-value@judge.invalid/v1",
    }
    saved = to_yaml(load_config("quickstart", [f"reward.terms.secret_word={json.dumps(term)}"]))
    assert "-value" not in saved
    assert yaml.safe_load(saved)["reward"]["terms"]["secret_word"]["path"] == "a.py"
    (tmp_path / "saved.yaml").write_text(saved)
    with pytest.raises(UserError, match="Give it again"):
        load_config(tmp_path / "saved.yaml", ["reward.terms.secret_word.judge_url=null"])


def test_a_critique_reward_replaces_the_terms():
    config = load_config("rise_cpu", ["reward.terms.a.weight=1", "rise.reward_path=critique.py"])
    assert [part.config.path for part in critique_reward_config(config).parts] == ["critique.py"]


def test_the_data_check_tries_each_built_in_term_alone():
    config = load_config("quickstart", ["reward.terms={pick: {name: choice}, style: {path: never_loaded.py}}"])
    previews = [Preview(Problem("Which?", "Venus", "planets"), RewardContext("Which?"))]
    (notice,) = asyncio.run(check_sample(config, previews, scorer=None))
    assert notice.text.startswith("reward.terms.pick.name=choice cannot score 1 of 1")


def test_grade_prints_the_terms(tmp_path, write):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"response": "abc"}])
    output = megarl(
        "grade", rows, f"reward.terms.length.path={write(LENGTH)}", "reward.terms.length.weight=2", "--json"
    )
    assert json.loads(output) == {"correct": True, "reward": 6, "terms": {"length": 3}}


@pytest.mark.full
def test_a_run_trains_on_the_sum_and_evaluates_with_it(tiny, tmp_path, write):
    conf = write_live_config(tmp_path, tiny())
    named = {"answer": {"name": "f1"}, "length": {"path": write(LENGTH, "length.py"), "weight": 0.5}}
    settings = ["reward.path=null", f"reward.terms={json.dumps(named)}"]
    megarl("train", conf, *settings, "run.steps=1")
    rows = [*map(json.loads, (tmp_path / "run/rollouts/step-000001.jsonl").read_text().splitlines())]
    assert any(row["reward"] for row in rows)
    for row in rows:
        assert row["reward"] == row["extras"]["term/answer"] + 0.5 * row["extras"]["term/length"]
    assert "train" in megarl("eval", conf, *settings, f"data.eval={tmp_path / 'train.jsonl'}")
