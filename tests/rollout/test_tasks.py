"""Which prompts a step or an evaluation draws from the run's tasks."""

import pytest

from megarl import load_config
from megarl.config.schema import Config
from megarl.core.records import DataCursor
from megarl.launch.preflight import prepare_evaluation
from megarl.rollout.mixture import TaskMixture
from megarl.rollout.tasks import TaskSpec, task_specs
from tests.rollout.cases import open_job
from tests.support.commands import write_live_config
from tests.support.tiny import write_jsonl


@pytest.mark.parametrize(
    ("files", "limit", "expected", "banner"),
    [
        ("a", 3, "a0 a1 a2", "3 of 6 held-out"),
        ("a", 8, "a0 a1 a2 a3 a4 a5", "and 6 held-out"),
        ("a b", 4, "a0 a1 b0 b1", "4 of 8 held-out"),
        ("a b", 7, "a0 a1 a2 a3 a4 b0 b1", "7 of 8 held-out"),
        ("a b", 1, "a0 b0", "2 of 8 held-out"),
        ("mixed", 2, "mixed0 mixed3", "2 of 5 held-out"),
    ],
)
def test_max_problems_is_shared_among_the_sources_and_the_banner_is_true(case, files, limit, expected, banner):
    folder = case("end-of-turn")
    for name, sources in {"a": "aaaaaa", "b": "bb", "mixed": "xxxyy"}.items():
        rows = [{"prompt": f"{name}{n}", "answer": "4", "data_source": source} for n, source in enumerate(sources)]
        write_jsonl(folder / f"{name}.jsonl", rows)
    _, tasks = open_job(folder, f"data.eval={[f'{n}.jsonl' for n in files.split()]}", f"eval.max_problems={limit}")
    assert [each.prompt.problem.prompt for each in tasks.for_evaluation()] == expected.split()
    assert banner in tasks.notices(steps=1)[0].text


@pytest.fixture
def mixture(tiny, tmp_path):
    """Return a function that makes a mixture of two tasks, with 10 problems of weight 3 and 4 problems of weight 1."""
    conf = write_live_config(tmp_path, tiny())
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": f"Other {n}", "answer": n} for n in range(4)])

    def make(*overrides, cursors=None):
        config = load_config(conf, ["rollout.prompts=4", *overrides])
        other_config = load_config(conf, [*overrides, f"data.train={other}", "rollout.samples=2"])
        specs = [TaskSpec("sums", config, weight=3), TaskSpec("other", other_config)]
        return TaskMixture(prepare_evaluation(config, None), specs, cursors or [DataCursor()] * 2)

    return make


def drawn(assignments):
    return [(each.task_name, each.prompt.problem.prompt, each.prompt.index, each.prompt.seed) for each in assignments]


def test_the_top_level_keys_make_one_task():
    config = Config()
    assert task_specs(config) == [TaskSpec("", config, weight=1)]


def test_prompts_are_drawn_by_weight_and_with_their_own_tasks_settings(mixture):
    tasks = mixture()
    steps = [tasks.draw(4) for _ in range(3)]
    for step in steps:
        assert [(each.task_name, each.prompt.samples) for each in step] == [("sums", 4)] * 3 + [("other", 2)]
        assert [each.prompt.index for each in step] == [0, 1, 2, 3]
    assert len({each.prompt.seed for step in steps for each in step}) == 12


def test_a_resumed_mixture_draws_again_what_was_not_trained(mixture):
    tasks = mixture()
    trained, pending = tasks.draw(3), tasks.draw(3)
    resumed = mixture(cursors=tasks.mark_trained(trained))
    assert drawn(resumed.draw(3)) == drawn(pending)
    assert drawn(resumed.draw(3)) == drawn(tasks.draw(3))


def test_an_epoch_draws_every_problem_of_every_task_once(mixture):
    tasks = mixture("run.steps=null")
    steps = [tasks.draw(4) for _ in range(tasks.steps)]
    assert [len(step) for step in steps] == [4, 4, 4, 2] and tasks.draw(4) == []
    assert len({each.prompt.problem.prompt for step in steps for each in step}) == 14
