"""Which prompts an evaluation draws from a task."""

import pytest

from tests.rollout.cases import open_job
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


def test_an_evaluation_can_sample_in_its_own_way(case):
    folder = case("end-of-turn")
    write_jsonl(folder / "a.jsonl", [{"prompt": "a", "answer": "4"}])
    _, tasks = open_job(folder, "data.eval=a.jsonl", "rollout.top_k=5", "eval.top_k=0", "eval.top_p=0.7")
    samplings = [each.prompt.sampling for each in (*tasks.draw(1), *tasks.for_evaluation())]
    assert [(sampling.top_k, sampling.top_p) for sampling in samplings] == [(5, 1), (None, 0.7)]
