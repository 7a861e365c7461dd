"""Which prompts a step draws from several tasks, and by a curriculum."""

import random
from collections import Counter
from fractions import Fraction

import pytest

from megarl import RunError, UserError, load_config
from megarl.launch.preflight import prepare_evaluation
from megarl.rollout.mixture import TaskMixture, next_task
from tests.support.commands import write_live_config
from tests.support.tiny import write_jsonl


@pytest.fixture
def mixture(tiny, tmp_path):
    """Return a function that makes a mixture of two tasks, with 10 problems of weight 3 and 4 problems of weight 1."""
    conf = write_live_config(tmp_path, tiny())
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": f"Other {n}", "answer": n} for n in range(4)])
    tasks = ["tasks.sums.weight=3", f"tasks.other.data.train={other}", "tasks.other.rollout.samples=2"]

    def make(*overrides, states=None, is_mixed=True):
        config = load_config(conf, ["rollout.prompts=4", *tasks * is_mixed, *overrides])
        return TaskMixture(prepare_evaluation(config, None), states or {})

    return make


def drawn(assignments):
    return [(each.task_name, each.prompt.problem.prompt, each.prompt.index, each.prompt.seed) for each in assignments]


def train(tasks, count, outcome=lambda number: [True, False]):
    assignments = tasks.draw(count, 1)
    return assignments, tasks.mark_trained([(each, outcome(each.number)) for each in assignments])


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_every_task_stays_within_one_prompt_of_its_share(count):
    for seed in range(20):
        weights = random.Random(seed).choices([1, 1, 2, 3, 10, 47], k=count)
        shares = {str(n): Fraction(weight, sum(weights)) for n, weight in enumerate(weights)}
        counts, errors = dict.fromkeys(shares, 0), []
        for total in range(1, 150):
            counts[next_task(shares, counts)] += 1
            errors.append([counts[name] - share * total for name, share in shares.items()])
        for own in zip(*errors, strict=True):
            assert max(map(abs, own)) < 1 and (count > 2 or max(own) - min(own) <= 1)


def test_prompts_are_drawn_by_weight_and_with_their_own_tasks_settings(mixture):
    tasks = mixture()
    steps = [tasks.draw(4, step) for step in (1, 2, 3)]
    for step in steps:
        assert Counter((each.task_name, each.prompt.samples) for each in step) == {("sums", 4): 3, ("other", 2): 1}
        assert [each.prompt.index for each in step] == [0, 1, 2, 3]
    assert len({each.prompt.seed for step in steps for each in step}) == 12


def test_a_resumed_mixture_draws_again_what_was_not_trained(mixture):
    tasks = mixture()
    trained, pending = tasks.draw(3, 1), tasks.draw(3, 2)
    resumed = mixture(states=tasks.mark_trained([(each, [True]) for each in trained]))
    assert drawn(resumed.draw(3, 2)) == drawn(pending)
    assert drawn(resumed.draw(3, 3)) == drawn(tasks.draw(3, 3))


def test_new_weights_hold_from_the_step_of_the_change_and_a_paused_task_keeps_its_place(mixture):
    _, states = train(mixture(), 40)
    step, _ = train(mixture("tasks.sums.weight=1", states=states), 4)
    assert Counter(each.task_name for each in step) == {"sums": 2, "other": 2}
    _, paused = train(mixture("tasks.other.weight=0", states=states), 4)
    assert {each.position for each in mixture(states=paused).draw(4, 1)} == {10, 34, 35, 36}


def test_a_paused_task_cannot_return_in_another_order(mixture):
    _, states = train(mixture(), 4)
    _, paused = train(mixture("tasks.other=null", states=states), 4)
    with pytest.raises(UserError, match=r"tasks\.other: data\.train or data\.shuffle has changed"):
        mixture("tasks.other.data.shuffle=false", states=paused)


def test_the_last_step_of_an_epoch_does_not_depend_on_where_the_run_resumes(mixture):
    settings = "run.steps=null", "tasks.sums.weight=9", "rollout.prompts=3"
    tasks = mixture(*settings)
    for step in range(1, 6):
        assert step + mixture(*settings, states=train(tasks, 3)[1]).steps == tasks.steps == 14


def test_an_epoch_keeps_the_weights_until_every_task_has_been_through_its_problems(mixture):
    tasks = mixture("run.steps=null")
    prompts = [each for step in range(tasks.steps) for each in tasks.draw(4, step)]
    assert Counter(each.task_name for each in prompts) == {"sums": 12, "other": 4}
    assert len({each.prompt.problem.prompt for each in prompts}) == 14


@pytest.mark.parametrize(("skip", "rare"), [("[solved]", {0}), ("[solved,unsolved]", {0, 1})])
def test_problems_with_a_streak_are_seldom_drawn_and_resuming_changes_nothing(skip, rare, mixture):
    def outcome(number):
        return {0: [True, True], 1: [False, False], 2: []}.get(number, [True, False])

    settings = f"curriculum.skip={skip}", "curriculum.patience=2", "curriculum.retry=0.05"
    tasks = mixture(*settings, is_mixed=False)
    for _ in range(2):
        step, states = train(tasks, 10, outcome)
        assert len({each.number for each in step}) == 10
    assert states[""].history[:4].tolist() == [(4, 4, 2), (4, 0, -2), (0, 0, 0), (4, 2, 0)]
    assert tasks.curriculum_metrics() == {f"curriculum/{name}": 0.1 for name in ("solved", "unsolved", "unseen")}
    later = tasks.draw(1000, 3)
    counts = Counter(each.number for each in later)
    assert {number for number in range(10) if counts[number] < 25} == rare and len(counts) == 10
    assert drawn(mixture(*settings, states=states, is_mixed=False).draw(1000, 3)) == drawn(later)


def test_a_plug_in_chooses_by_pass_rate_and_a_wrong_choice_is_named(mixture, tmp_path):
    (tmp_path / "choose.py").write_text(
        "def best(candidates, count):\n"
        "    return [(candidates.pass_rate > 0.6).argmax()] * count if candidates.episodes.any() else range(count)\n"
        "def beyond(candidates, count):\n"
        "    return [len(candidates.problems)] * count\n"
    )
    tasks = mixture(f"tasks.sums.curriculum.choose={tmp_path}/choose.py:best")
    train(tasks, 4, lambda number: [True, number == 2])
    assert [each.number for each in tasks.draw(4, 2) if each.task_name == "sums"] == [2, 2, 2]
    with pytest.raises(RunError, match=r"tasks\.sums\.curriculum\.choose must return 3 whole numbers from 0 to 9"):
        mixture(f"tasks.sums.curriculum.choose={tmp_path}/choose.py:beyond").draw(4, 1)
