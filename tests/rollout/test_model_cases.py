"""Tool calls in each scripted model's own format, and a whole run on each model."""

from contextlib import chdir
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from megarl import UserError
from tests.rollout.cases import first_episode, open_job, task_data, warnings_of
from tests.support.commands import megarl
from tests.support.tiny import read_jsonl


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
