"""The `tasks` of a config, and reporting all of a config's mistakes at once."""

import pytest

from megarl import UserError, load_config
from megarl.config.show import differences, public_tree, to_yaml
from megarl.config.tasks import task_specs

CONFIG = """
model: {path: m}
data: {template: "Q: {prompt}", eval: general.jsonl}
reward: {path: shared.py, kwargs: {strict: true}, workers: 3}
tasks:
  sums: {weight: 3, data: {train: a.jsonl, eval: b.jsonl}}
  quiz: {data: {train: c.jsonl}, reward: {name: choice}, rollout: {max_new_tokens: 7}}
"""


@pytest.fixture
def conf(tmp_path):
    (tmp_path / "conf.yaml").write_text(CONFIG)
    return tmp_path / "conf.yaml"


def test_a_task_inherits_what_it_does_not_set_but_no_other_reward_and_no_held_out_data(conf):
    quiz, sums, general = task_specs(load_config(conf, ["tasks.sums.data.template={prompt}: 007"]))
    assert [(spec.name, spec.weight) for spec in (quiz, sums, general)] == [("quiz", 1), ("sums", 3), ("", 0)]
    assert [spec.config.data.eval for spec in (quiz, sums, general)] == [None, "b.jsonl", "general.jsonl"]
    assert (quiz.config.data.template, sums.config.data.template) == ("Q: {prompt}", "{prompt}: 007")
    reward = quiz.config.reward
    assert (reward.name, reward.path, reward.kwargs, reward.workers) == ("choice", None, {}, 3)
    assert (sums.config.reward.path, sums.config.rollout.max_new_tokens) == ("shared.py", 512)


def test_a_saved_config_loads_the_same_and_shows_what_changed(conf, tmp_path):
    (tmp_path / "saved.yaml").write_text(to_yaml(config := load_config(conf)))
    assert load_config(tmp_path / "saved.yaml") == config
    changed = load_config(conf, ["tasks.sums=null", "tasks.quiz.weight=2"])
    changes = differences(public_tree(config), changed)
    assert changes["tasks.quiz.weight"] == (1, 2) and changes["tasks.sums.data.train"] == ("a.jsonl", None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tasks.quiz.rollout.temperature=0.5", "tasks.quiz: rollout.temperature is the same for all tasks"),
        ("tasks.quiz.reward.nmae=f1", "tasks.quiz: Unknown key reward.nmae. Did you mean reward.name?"),
        ("tasks.quiz.wieght=2", "tasks.quiz: Unknown key wieght. A task takes weight, data"),
        ("tasks.quiz.weight=-1", "tasks.quiz.weight must be a number that is at least 0"),
        ("tasks.quiz.rollout.samples=0", "tasks.quiz: rollout.samples must be at least 1"),
        ("tasks.quiz.rollout.environment=external", "tasks.quiz: rollout.environment=external needs agent.function"),
        ("tasks.new.weight=1", "tasks.new.data.train is required"),
        ("tasks={a/b: {}}", "A task's name takes only letters"),
        ("tasks=[a, b]", "tasks must be a mapping"),
        ("data.train=x.jsonl", "data.train would not be used"),
        ("agent.command=[a, 010]", "agent.command: YAML reads one word as the value 8"),
        ("algorithm.name=sft", "sft takes no tasks"),
        ("tasks.sums.curriculum.skip=[solved]", "tasks.sums: A curriculum does not draw every problem"),
    ],
)
def test_a_mistake_in_a_task_is_named(override, message, conf):
    with pytest.raises(UserError) as refusal:
        load_config(conf, [override])
    assert str(refusal.value).startswith(message)


def test_all_mistakes_are_reported_together_but_not_what_follows_from_them(tmp_path):
    (tmp_path / "conf.yaml").write_text("model: {pth: m}\ndata: {train: d}\nrollout: {sampels: 4, prompts: 0}\n")
    with pytest.raises(UserError) as refusal:
        load_config(tmp_path / "conf.yaml", ["train.max_token=9", "optim.min_lr=1", "fp8.rollout_skip=[attention]"])
    header, *lines = str(refusal.value).splitlines()
    expected = [
        "model.pth",
        "rollout.sampels",
        "train.max_token.",
        "rollout.prompts must",
        "fp8.rollout_skip",
        "optim.min_lr",
    ]
    assert header == "The config has 6 mistakes:"
    assert all(text in line for text, line in zip(expected, lines, strict=True))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("rollout.sample=3 rollout.extra_prompts=99", ["rollout.sample.", "rollout.extra_prompts", "data.train is"]),
        ("data.trian=d optim.lr=${nope}", ["data.trian", "'nope' not found"]),
        ("data.train=d reward.terms={a:3,b:4}", ["reward.terms", "reward.terms"]),
        ("data.train=d tools.search_url=a tools.reader_url=b", ["tools.search_url", "tools.reader_url"]),
    ],
)
def test_one_mistake_hides_no_other(overrides, expected, tmp_path):
    (tmp_path / "conf.yaml").write_text("model: {path: m}")
    with pytest.raises(UserError) as refusal:
        load_config(tmp_path / "conf.yaml", overrides.split())
    assert all(text in line for text, line in zip(expected, str(refusal.value).splitlines()[1:], strict=True))
