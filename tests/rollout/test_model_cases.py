"""Tiny scripted models, each with a fault of real model folders. They always give one reply, so the result is known."""

import asyncio
import json
import shutil
from contextlib import chdir
from dataclasses import replace

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from megarl import UserError, load_config
from megarl.checkpoint.model_folder import open_model
from megarl.checkpoint.tokenizer import name_plain_class, read_tokenizer
from megarl.engines.interface import EngineSettings
from megarl.engines.local.engine import LocalEngine
from megarl.envs.registry import environment_class
from megarl.launch.preflight import prepare_evaluation
from megarl.rewards.scorer import open_scorer
from megarl.rollout.task_data import TaskData
from megarl.rollout.tasks import task_specs
from tests.support.commands import ROOT, megarl
from tests.support.tiny import make_tokenizer, read_jsonl, write_jsonl

CASES = ROOT / "tests/cases"
BOS, END_OF_TEXT, IM_END, RIGHT_ANSWER, NEXT_QUESTION = 3, 0, 2, 293, 294


def task_data(job):
    (spec,) = task_specs(job.config)
    return TaskData(job, spec, job.model.load_tokenizer(), job.state.ledger)


@pytest.fixture
def case(tmp_path):
    """Copy a case, since a test may change it."""
    return lambda name: shutil.copytree(CASES / name, tmp_path / name)


def open_job(folder, *overrides):
    with chdir(folder):
        config = load_config(folder / "run.yaml", ["cluster.gpus_per_node=0", "reward.workers=1", *overrides])
        job = prepare_evaluation(config, None)
        return job, task_data(job)


def first_episode(folder, *overrides):
    """Play the first held-out problem with the real tasks, environment, engine and reward, all in this process."""
    job, tasks = open_job(folder, *overrides)
    config = job.config

    async def play():
        engine = LocalEngine(EngineSettings(job.model, "float32", (), 1, 2048, 4, True, 0, folder, (0, 0), 1, {}, True))
        await engine.start()
        async with open_scorer(config.reward) as scorer:
            kind = environment_class(config.rollout.environment)
            environment = kind(config, tasks.tokenizer, scorer, job.model.architecture.context)
            await environment.check()
            groups = await environment.run(tasks.for_evaluation()[0].prompt, engine)
            await environment.close()
        await engine.stop()
        return groups[0].episodes[0]

    with chdir(folder):
        return asyncio.run(play())


def warnings_of(tasks):
    return [notice.text for notice in tasks.notices(steps=1) if notice.warning]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_chat_ends_at_its_templates_end_of_turn(case):
    episode = first_episode(case("end-of-turn"))
    assert episode.rows[0].output_ids.tolist() == [RIGHT_ANSWER, IM_END] and not episode.rows[0].truncated
    assert episode.score.correct and episode.text == "It is \\boxed{4}."


def test_a_stop_string_ends_the_scored_text_even_within_a_token(case):
    stop = ["rollout.end_of_turn=null", "rollout.stop=[Next question]", "reward.name=f1"]
    episode = first_episode(case("end-of-turn"), *stop)
    assert episode.rows[0].output_ids.tolist() == [RIGHT_ANSWER, IM_END, NEXT_QUESTION]
    assert episode.text == "It is \\boxed{4}. Next question" and not episode.rows[0].truncated


@pytest.mark.parametrize(
    ("overrides", "prompt", "stop_ids"),
    [
        ([], "Two?", (END_OF_TEXT, IM_END)),
        (["data.chat=false"], "Two?", (END_OF_TEXT,)),
        (["data.chat=false"], [{"role": "user", "content": "Two?"}], (END_OF_TEXT, IM_END)),
        (["data.chat=false"], "<|im_start|>user\nTwo?<|im_end|>\n<|im_start|>assistant\n", (END_OF_TEXT, IM_END)),
        (["data.chat=false", "rollout.end_of_turn=<|eot_id|>"], "Two?", (END_OF_TEXT, 6)),
        (["rollout.end_of_turn=null", "rollout.stop_token_ids=[40]"], "Two?", (END_OF_TEXT, 40)),
        (["rollout.ignore_eos=true"], "Two?", ()),
        (["rollout.ignore_eos=true", "rollout.stop_token_ids=[40]"], "Two?", (40,)),
    ],
)
def test_which_ids_end_a_response(case, overrides, prompt, stop_ids):
    folder = case("end-of-turn")
    write_jsonl(folder / "data.jsonl", [{"prompt": prompt, "answer": "2"}])
    _, tasks = open_job(folder, *overrides)
    assert tasks.draw(1)[0].prompt.sampling.stop_ids == tasks.for_evaluation()[0].prompt.sampling.stop_ids == stop_ids


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.stop_token_ids=[295]", "below the model's vocab_size, 295"),
        ("rollout.end_of_turn=<|im_stop|>", "must be one token"),
        (f"rollout.stop={[f's{n}' for n in range(32)]}", "at most 31 strings"),
        ("reward.reasoning_markers=[<a>]", "reward.reasoning_markers"),
    ],
)
def test_stops_and_markers_that_cannot_be_honoured_are_refused(case, override, message):
    with pytest.raises(UserError, match=message):
        open_job(case("end-of-turn"), override)


def test_a_template_whose_end_of_turn_is_no_token_gets_a_warning(case):
    folder = case("end-of-turn")
    (folder / "model/chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}\n### End\n{% endfor %}")
    (warning,) = warnings_of(open_job(folder)[1])
    assert "'### End'" in warning and "rollout.stop" in warning
    assert warnings_of(open_job(folder, "rollout.stop=['### End']")[1]) == []
    assert warnings_of(open_job(folder, "data.chat=false")[1]) == []


def test_tokenizer_json_is_followed_whatever_class_is_named(case):
    episode = first_episode(case("llama-tokenizer-class"))
    assert episode.text == "The answer is four" and episode.score.reward == 1
    published = Tokenizer.from_file(str(CASES / "llama-tokenizer-class/model/tokenizer.json"))
    assert "What is the sum of two and two?" in published.decode(episode.rows[0].prompt_ids.tolist())


def test_an_exported_folder_names_a_class_that_keeps_the_spaces(tmp_path):
    source = open_model(CASES / "llama-tokenizer-class/model", "model.path")
    source.copy_companions(tmp_path, None)
    ids = source.load_tokenizer().encode("two and two")
    for folder in (tmp_path, source.tokenizer_folder(tmp_path / "for-server")):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.encode("two and two") == ids and tokenizer.decode(ids) == "two and two"
        assert tokenizer.eos_token == "<|im_end|>" and tokenizer.chat_template


def test_an_exported_folder_keeps_a_class_that_agrees(case, tmp_path):
    model = case("end-of-turn") / "model"
    edit_json(model / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    open_model(model, "model.path").copy_companions(tmp_path, None)
    assert (tmp_path / "tokenizer_config.json").read_bytes() == (model / "tokenizer_config.json").read_bytes()


def test_a_tokenizer_that_cannot_round_trip_is_refused(case):
    folder = case("llama-tokenizer-class")
    edit_json(folder / "model/tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    with pytest.raises(UserError, match=r"cannot round-trip a sentence.*Thesumof"):
        open_job(folder)
    open_model(folder / "model", "model.path").copy_companions(folder, None)  # It can still be converted.
    assert (folder / "tokenizer_config.json").read_bytes() == (folder / "model/tokenizer_config.json").read_bytes()


def test_tokens_that_only_the_named_class_supplies_are_kept(tmp_path):
    core = make_tokenizer().backend_tokenizer
    core.add_special_tokens(["<s>", "</s>"])
    core.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    for _ in ("as given", "as exported"):
        tokenizer = read_tokenizer(tmp_path)
        assert (tokenizer.bos_token, tokenizer.eos_token_id) == ("<s>", core.token_to_id("</s>"))
        name_plain_class(tmp_path, tmp_path)


def test_a_plain_prompt_without_its_bos_gets_a_warning_that_names_the_setting(case):
    folder = case("no-bos")
    _, without = open_job(folder)
    (warning,) = warnings_of(without)
    assert "data.add_bos=true" in warning and "<|begin_of_text|>" in warning
    expected = [BOS, *without.train.ids[0]]
    typed = "data.template=<|begin_of_text|>{prompt}"
    for overrides in (["data.add_bos=true"], [typed], [typed, "data.add_bos=true"]):
        _, tasks = open_job(folder, *overrides)
        assert tasks.train.ids[0].tolist() == expected and warnings_of(tasks) == []
    _, cut = open_job(folder, "data.add_bos=true", "data.max_prompt_tokens=3", "data.overlong=cut_left")
    assert cut.train.ids[0].tolist() == [BOS, *expected[-2:]]


def test_a_bos_is_missed_only_where_the_folder_asks_for_one(case):
    folder = case("end-of-turn")
    assert warnings_of(open_job(folder, "data.chat=false")[1]) == []
    edit_json(folder / "model/tokenizer_config.json", add_bos_token=True)
    assert "data.add_bos" in warnings_of(open_job(folder, "data.chat=false")[1])[0]
    assert open_job(folder, "data.chat=false", "data.add_bos=true")[1].train.ids[0][0] == BOS
    assert warnings_of(open_job(folder)[1]) == []


@pytest.mark.parametrize("name", ["llama-tool-call", "xml-tool-call"])
def test_a_call_is_parsed_in_the_format_that_the_template_asks_for(case, name):
    episode = first_episode(case(name), "reward.name=f1")
    assert (episode.counts["turns"], episode.counts["valid_calls"], episode.counts["calls"]) == (2, 1, 1)
    assert episode.transcript[3] == {"role": "tool", "content": "4"}
    first, second = episode.rows
    assert second.prompt_ids[: len(first.input_ids)].tolist() == first.input_ids.tolist()


def test_an_unknown_tool_format_is_refused_only_in_a_run_with_tools(case):
    folder = case("xml-tool-call")
    template = folder / "model/chat_template.jinja"
    asked = "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"
    template.write_text(template.read_text().replace(asked, "CALL name(key=value)"))
    with pytest.raises(UserError, match=r"agent\.tool_format"):
        open_job(folder)
    assert warnings_of(open_job(folder, "rollout.environment=single_turn")[1]) == []
    assert warnings_of(open_job(folder, "agent.tool_format=qwen_xml")[1]) == []


def test_a_system_prompt_in_another_tool_format_gets_a_warning(case):
    job, _ = open_job(folder := case("xml-tool-call"))
    system = 'Call <tool_call>{"name": "add", "arguments": {}}</tool_call>.'
    with chdir(folder):
        tasks = task_data(replace(job, config=replace(job.config, data=replace(job.config.data, system=system))))
    (warning,) = warnings_of(tasks)
    assert "hermes" in warning and "qwen_xml" in warning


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


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("end-of-turn", [], {"reward/accuracy": 1, "rollout/length": 2}),
        ("llama-tokenizer-class", [], {"reward/mean": 1}),
        ("llama-tokenizer-class", ["rollout.engine=sglang", "rollout.stop=[answer is]"], {"reward/mean": 0}),
        ("no-bos", [], {"step": 1}),
        ("llama-tool-call", [], {"agent/turns": 2, "agent/valid_calls": 1}),
        ("xml-tool-call", [], {"agent/turns": 2, "agent/valid_calls": 1}),
    ],
)
def test_each_case_as_a_whole_run(case, name, overrides, expected):
    folder = case(name)
    paths = [f"model.path={folder}/model", f"data.train={folder}/data.jsonl", f"run.dir={folder}/out"]
    paths += [f"agent.tools=[{folder}/tool.py:add]"] if (folder / "tool.py").exists() else []
    output = megarl("train", folder / "run.yaml", "data.eval=null", "cluster.gpus_per_node=0", *paths, *overrides)
    (metrics,) = read_jsonl(folder / "out/metrics.jsonl")
    assert {key: metrics[key] for key in expected} == expected
    assert ("data.add_bos" in output) == (name == "no-bos")
    exported = AutoTokenizer.from_pretrained(folder / "out/hf")
    assert exported.decode(exported.encode("two and two", add_special_tokens=False)) == "two and two"
    if overrides:
        rows = read_jsonl(folder / "out/rollouts/step-000001.jsonl")
        assert {exported.decode(row["output_ids"]) for row in rows} == {"The answer is"}
