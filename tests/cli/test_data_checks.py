"""The check before the first step, in `megarl data check` and in `megarl train`."""

import asyncio
import json

import pytest
import yaml

from megarl.config.load import load_any_config
from megarl.data.reading.readers import data_sources
from megarl.launch.data_check import check_data
from megarl.rollout.data_checks import spread
from tests.support.commands import ROOT, megarl
from tests.support.tiny import read_jsonl, write_jsonl

WORKING = "Two apples and three more apples make five."
SUMS = [{"question": f"What is {n} + {n}?", "answer": 2 * n} for n in range(1, 9)]


def write_config(folder, model, train, held_out=None, data=(), **sections):
    files = {"train": str(write_jsonl(folder / "train.jsonl", train))}
    if held_out:
        files["eval"] = str(write_jsonl(folder / "test.jsonl", held_out))
    config = {"model": {"path": str(model)}, "data": files | dict(data), **sections}
    (folder / "conf.yaml").write_text(yaml.safe_dump(config))
    return folder / "conf.yaml"


def report_on(conf, file=None, overrides=()):
    source = file and data_sources("FILE", str(file))[0]
    return asyncio.run(check_data(load_any_config(conf, overrides), source, has_model=True))


def warnings_of(conf, file=None, overrides=()):
    return [notice.text for notice in report_on(conf, file, overrides).notices if notice.warning]


def test_a_sample_spans_its_file():
    assert list(spread(range(3), 64)) == [0, 1, 2] and not spread(range(0), 64)
    numbers = spread(range(10, 7483), 64)
    assert len(numbers) == 64 and numbers[0] == 10 and numbers[-1] > 7300


def test_each_fault_of_a_config_gets_its_warning(tiny, tmp_path):
    train = [
        *SUMS,
        {"question": "Half of nine?", "answer": "4,5", "hint": "Divide."},
        {"question": f"2 + 3? {WORKING}", "answer": 5, "solution": WORKING},
        {"question": "Any?", "answer": "\\frac{1}{"},
        {"question": "Which?", "answer": {"value_of": 3}},
    ]
    conf = write_config(tmp_path, tiny(), train, [SUMS[2], {"question": "New?", "answer": 1}])
    leak, failed, *_, unparsed, unused, ambiguous, overlap = warnings_of(conf)
    assert leak.startswith('1 of 14 sampled prompts hold their own solution, such as "2 + 3? Two')
    assert "cannot score 1 of 14" in failed and "data.answer_key" in failed
    assert "cannot parse the answer of 1 of 14" in unparsed and "\\frac{1}{" in unparsed
    assert "train.jsonl: these fields are unused: hint" in unused and "data.template" in unused
    assert ambiguous.startswith("1 answers could be a decimal or a list") and '"4,5" in train' in ambiguous
    assert overlap.startswith('1 of 2 held-out problems are also trained on, such as "What is 3 + 3?" in test')


def test_a_reward_that_reads_another_form_than_the_prompt_asks_for(tiny, tmp_path):
    conf = write_config(tmp_path, tiny(), SUMS, data={"template": '{prompt} Put the result after "####".'})
    (warning,) = warnings_of(conf, overrides=["reward.answer_form=boxed"])
    assert 'own answer as wrong for 8 of 8 sampled rows, such as "#### 2"' in warning
    assert warnings_of(conf) == []


def test_a_named_file_is_compared_with_the_other_side_of_its_config(tiny, tmp_path):
    conf = write_config(tmp_path, tiny(), SUMS, SUMS[:2], reward={"path": "unused.py"})
    for name in ("train.jsonl", "test.jsonl"):
        (warning,) = warnings_of(conf, tmp_path / name)
        assert warning.startswith("2 of 2 held-out problems")
    (tmp_path / "test.jsonl").unlink()
    (warning,) = warnings_of(conf, tmp_path / "train.jsonl")
    assert "was not compared with the config's own data" in warning


def test_a_training_and_a_held_out_source_may_share_a_name(tiny, tmp_path):
    data = {"eval": str(write_jsonl(tmp_path / "new/train.jsonl", SUMS))}
    report = report_on(write_config(tmp_path, tiny(), SUMS, data=data, reward={"path": "unused.py"}))
    assert [problems[0].source for problems in report.problems] == ["train", "train"]


def test_a_cut_prompt_is_shown_as_it_is_cut(tiny, tmp_path):
    data = {"max_prompt_tokens": 6, "overlong": "cut_left"}
    report = report_on(write_config(tmp_path, tiny(), SUMS, data=data, reward={"path": "unused.py"}))
    assert report.examples[0] == ("1 + 1?", "2")
    assert [notice.text for notice in report.notices] == [
        "8 prompts are longer than 6 tokens, and data.overlong is cut_left"
    ]


def test_an_agents_prompt_is_shown_with_its_tools(tiny, tmp_path):
    conf = write_config(tmp_path, tiny(), SUMS, rollout={"environment": "agent"}, reward={"name": "f1"})
    report = report_on(conf)
    assert '"search"' in report.examples[0][0] and "What is 1 + 1?" in report.examples[0][0] and not report.notices


def test_a_file_alone_names_its_unused_fields_beside_its_json(tmp_path):
    rows = [{"question": "Which is a prime?", "choices": ["8", "11"], "answer": 1}]
    shown, warning = megarl("data", "check", write_jsonl(tmp_path / "a.jsonl", rows), "--json").splitlines()
    assert json.loads(shown)["rows"] == 1 and "warning:" in warning and "unused: choices" in warning


@pytest.mark.parametrize("recipe", ["quickstart", "rise_cpu"])
@pytest.mark.full
def test_the_shipped_data_gets_no_warning(recipe, tiny):
    assert warnings_of(ROOT / f"conf/{recipe}.yaml", overrides=[f"model.path={tiny()}"]) == []


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["verl_gsm8k_train.parquet", "verl_deepscaler_train.parquet", "gsm8k_train.jsonl", "math_rise_val.jsonl"]
)
def test_published_data_is_not_accused_of_leaks_or_wrong_answers(name, sample_data, tiny, tmp_path):
    warnings = warnings_of(write_config(tmp_path, tiny(), SUMS), sample_data / name)
    assert not [warning for warning in warnings if "own solution" in warning or "own answer" in warning]


@pytest.mark.full
def test_a_run_shows_the_prompt_that_it_samples_from_and_warns_before_its_first_step(tiny, tmp_path):
    from transformers import AutoTokenizer

    conf = write_config(
        tmp_path,
        tiny(),
        [row | {"hint": "Add."} for row in SUMS],
        SUMS[:1],
        data={"chat": True, "shuffle": False, "template": '{prompt} Put the result after "####".'},
        reward={"answer_form": "boxed", "workers": 1},
        rollout={"prompts": 1, "samples": 2, "max_new_tokens": 2},
        cluster={"gpus_per_node": 0},
        run={"dir": str(tmp_path / "run"), "steps": 1, "save_rollouts": True},
    )
    start = megarl("train", conf).partition("step 0/1")[0]
    ids = read_jsonl(tmp_path / "run/rollouts/step-000001.jsonl")[0]["prompt_ids"]
    assert f"\n{AutoTokenizer.from_pretrained(tiny()).decode(ids)}[the response starts here]\n" in start
    assert all(text in start for text in ("own answer as wrong", "unused: hint", "1 of 1 held-out problems are also"))
