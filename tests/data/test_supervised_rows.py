"""Supervised data, as people store it, becomes the rows that a rollout of those turns would have had."""

import json
import shutil

import pandas as pd
import pytest

from megarl.checkpoint.model_folder import open_without_weights
from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.data.reading.readers import data_sources
from megarl.rollout.supervised_data import SupervisedData
from tests.support.tiny import CHAT_TEMPLATE, EOS, write_jsonl

TOOL_TEMPLATE = "{{ tools | tojson }}" + CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}",
)
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def turn(history, reply):
    opening = "".join(f"<|start|>{('user', 'assistant')[n % 2]}\n{text}<|end|>\n" for n, text in enumerate(history))
    return opening + "<|start|>assistant\n", reply + "<|end|>"


TWO_TURNS = [turn(["Q"], "A"), turn(["Q", "A", "R"], "B")]
WITH_CALL = [
    *chat("Q"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "7", "tool_call_id": "c1"},
    {"role": "assistant", "content": "Seven."},
]


@pytest.fixture
def load(tiny, tmp_path):
    def load_data(records, chat_template=None, **settings):
        model, config = tiny(), Config()
        if chat_template:
            model = shutil.copytree(model, tmp_path / "model", dirs_exist_ok=True)
            (model / "chat_template.jinja").write_text(chat_template)
        vars(config.data).update(settings)
        path = write_jsonl(tmp_path / "rows.jsonl", records) if isinstance(records, list) else records
        return SupervisedData(config, open_without_weights(str(model), ""), data_sources("", str(path)))

    return load_data


def texts(data):
    rows = [row for number in range(len(data)) for row in data.rows(number)]
    return [(data.tokenizer.decode(row.prompt_ids), data.tokenizer.decode(row.output_ids)) for row in rows]


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"messages": chat("Q", "A", "R", "B")}, {}, TWO_TURNS),
        ({"messages": chat("Q", "A", "R", "B", "Thanks")}, {}, TWO_TURNS),
        ({"messages": chat("Q", "A", "R", "B"), "answer": 3, "response": "B"}, {}, TWO_TURNS),
        ({"prompt": chat("Q", "A", "R"), "answer": "B"}, {}, TWO_TURNS[1:]),
        ({"prompt": chat("Q"), "response": {"role": "assistant", "content": "A"}}, {}, TWO_TURNS[:1]),
        ({"messages": [m | {"loss": m["content"] != "A"} for m in chat("Q", "A", "R", "B")]}, {}, TWO_TURNS[1:]),
        ({"conversations": '[{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]'}, {}, TWO_TURNS[:1]),
        ({"prompt": "Q", "response": [{"from": "Paris"}]}, {}, [("Q", '[{"from": "Paris"}]<|end|>')]),
        ({"prompt": "Q", "response": json.dumps(chat("R"))}, {}, [("Q", json.dumps(chat("R")) + "<|end|>")]),
        ({"prompt": '[{"from": "Paris"}] Legs?', "response": "1"}, {}, [('[{"from": "Paris"}] Legs?', "1<|end|>")]),
        (
            {"messages": chat("Q", "A", "R", "B"), "extra_info": {"hint": "!"}},
            {"template": "{prompt}{extra_info.hint}"},
            [turn(["Q!"], "A"), turn(["Q!", "A", "R"], "B")],
        ),
        ({"Messages": json.dumps(chat("Q", "A", "R", "B"))}, {}, TWO_TURNS),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, {}, TWO_TURNS[:1]),
        ({"messages": chat([{"type": "text", "text": "Q"}], "A")}, {}, TWO_TURNS[:1]),
        ({"messages": [m | {"weight": int(m["content"] != "A")} for m in chat("Q", "A", "R", "B")]}, {}, TWO_TURNS[1:]),
        ({"prompt": chat("Q", "A", "R"), "completion": chat("", "B")[1:]}, {}, TWO_TURNS[1:]),
        ({"prompt": chat("Q"), "response": "A"}, {}, TWO_TURNS[:1]),
        ({"question": "Q", "answer": "4", "solution": "A"}, {"chat": True}, TWO_TURNS[:1]),
        ({"prompt": "2+2", "answer": 4}, {"template": "{prompt}="}, [("2+2=", "4<|end|>")]),
        ({"prompt": "a", "mine": {"text": "b<|end|>"}}, {"response_key": "mine.text"}, [("a", "b<|end|>")]),
        ({"task": "Q", "input": "R", "output": "A"}, {"template": "{task} {input}"}, [("Q R", "A<|end|>")]),
    ],
)
def test_each_form_gives_its_turns(record, settings, expected, load):
    data = load([record], **settings)
    assert texts(data) == expected and data.warnings("training") == []


def test_a_message_that_spells_the_end_of_turn_does_not_end_there(load):
    (row,) = load([{"messages": chat("<|end|>", "x<|end|>y")}]).rows(0)
    assert row.output_ids.tolist().count(EOS) == row.prompt_ids.tolist().count(EOS) == 1 and len(row.output_ids) == 10


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_tool_calls_are_written_by_the_template_whatever_the_file(suffix, load, tmp_path):
    table, path = pd.DataFrame([{"messages": WITH_CALL, "tools": TOOLS}]), tmp_path / f"table.{suffix}"
    options = {"orient": "records", "lines": True} if suffix == "jsonl" else {"index": False}
    getattr(table, f"to_{suffix.removesuffix('l')}")(path, **options)
    data = load(path, TOOL_TEMPLATE)
    call = WITH_CALL[1] | {"content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    messages = [WITH_CALL[0], call, *WITH_CALL[2:]]
    for (prompt, output), end in zip(texts(data), (2, 4), strict=True):
        assert prompt + output == data.tokenizer.apply_chat_template(messages[:end], TOOLS, tokenize=False).rstrip()
    assert [output for _, output in texts(data)] == ['add{"a": 1}<|end|>', "Seven.<|end|>"]


@pytest.mark.parametrize(
    "reply", [{"content": "<think>\nHm.\n</think>\n\nA"}, {"content": "A", "reasoning_content": "Hm."}]
)
def test_reasoning_is_trained_on_where_the_template_drops_it_from_the_history(reply, load):
    template = CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1].lstrip()")
    template = template.replace("assistant\n", "assistant\n<think>\n")
    messages = [*chat("Q"), {"role": "assistant", **reply}, *chat("R", "B")]
    prompts = [prompt + "<think>\n" for prompt, _ in TWO_TURNS]
    outputs = ["Hm.\n</think>\n\nA<|end|>", "\n</think>\n\nB<|end|>"]
    assert texts(load([{"messages": messages}], chat_template=template)) == list(zip(prompts, outputs, strict=True))


def test_stripped_reasoning_comes_before_a_tool_call_whose_nulls_are_kept(load):
    call = {"name": "add", "arguments": {"a": None}}
    reply = {"role": "assistant", "content": "Hm. So", "reasoning_content": "Hm.", "tool_calls": [call]}
    ((_, output),) = texts(load([{"messages": [*chat("Q"), reply]}], TOOL_TEMPLATE))
    assert output == '<think>\nHm.\n</think>\n\nHm. Soadd{"a": null}<|end|>'


def test_a_chat_with_an_empty_message_is_skipped_and_its_other_fields_are_reported(load):
    data = load([{"messages": chat(*pair), "context": "?"} for pair in [("Q", "A"), ("Q", None), (None, "A")]])
    skipped, unused = (notice.text for notice in data.warnings("training"))
    assert len(data) == 1 and "2 training rows were skipped" in skipped and "unused: context." in unused


def test_what_is_skipped_dropped_or_unused_is_reported(load):
    records = [{"prompt": "a", "response": "x" * n, "context": "?"} for n in (1, 0, 600)]
    dropped, cut = load(records), load(records, overlong="cut_right")
    assert len(dropped) == 1 and len(cut) == 2 and len(cut.rows(1)[0].output_ids) == 511 and cut.rows(1)[0].truncated
    skipped, overlong, unused = (notice.text for notice in dropped.warnings("training"))
    assert "line 2 has no response" in skipped and "1 training responses" in overlong and "unused: context" in unused
    with pytest.raises(UserError, match="line 3 has a prompt of 1 tokens and a response of 601"):
        load(records, overlong="error")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": WITH_CALL}, "tool call that the model's chat template cannot write"),
        ({"messages": chat("Q", "A"), "tools": TOOLS}, "`tools`, which the model's chat template leaves out"),
        ({"messages": [{"role": "asistant", "content": "A"}]}, "`role` must be"),
        ({"messages": chat([{"type": "image_url", "image_url": "x"}], "A")}, "parts that are all text"),
        ({"prompt": chat("Q", "A"), "completion": "B"}, "Set data.response_key=completion"),
        ({"prompt": "Q", "output": "A", "system": "S"}, "`system` needs chat prompts"),
        ({"prompt": "Q", "reply": "A"}, "has no response; its fields are prompt, reply. Fill it in, or set data.resp"),
    ],
)
def test_a_row_that_cannot_be_trained_as_written_is_named(record, message, load):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        load([record])
