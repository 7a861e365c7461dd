"""The four formats of a tool call: finding a template's, parsing it, and keeping a whole episode in it."""

import json
import random

import pydantic
import pytest

from megarl.config.schema import Config
from megarl.core.records import Problem, Row
from megarl.envs.agent.prompts import AgentPrompts
from megarl.envs.agent.tool_calls import ToolCall, parse_hermes_call
from megarl.envs.agent.tool_formats import FORMATS, formats_shown_in, template_tool_format
from megarl.envs.agent.tools import Tool
from megarl.envs.history import ChatFormat, History
from tests.support.agents import WITH_TOOLS, call, observations, play, qwen3_tokenizer, tokenizer_with
from tests.support.tiny import CHAT_TEMPLATE

EACH_ARGUMENT = "{% for key, value in f.arguments.items() %}"
# How a template writes the call `f`.
WRITTEN = {
    "hermes": "<tool_call>{{ f | tojson }}</tool_call>",
    "llama_json": """{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}""",
    "qwen_xml": "<tool_call><function={{ f.name }}>"
    + EACH_ARGUMENT
    + "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>",
    "glm": "<tool_call>{{ f.name }}"
    + EACH_ARGUMENT
    + "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>",
}
TOOL_FILE = "def repeat(text: str, times: int = 1) -> str:\n    return text * times\n"


def writing(written):
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + written + "{% endfor %}"
    return tokenizer_with(WITH_TOOLS.replace("{{ m.content }}", "{{ m.content }}" + calls))


def asking(instruction):
    return tokenizer_with(
        "{% if tools %}{{ " + json.dumps(instruction) + " }}{{ tools | tojson }}{% endif %}" + CHAT_TEMPLATE
    )


class Point(pydantic.BaseModel):
    x: int


def plot(title: str, size: int, tags: str | list[str] = "", at: Point | None = None, bold: bool = False) -> str:
    return title


SCHEMAS = [Tool(plot).schema]


@pytest.mark.parametrize("name", FORMATS)
def test_a_templates_format_is_how_it_writes_a_call_or_else_what_it_asks_for(name):
    assert template_tool_format(writing(WRITTEN[name])).name == name
    assert template_tool_format(asking(FORMATS[name].instruction)).name == name


def test_qwen3s_format_is_hermes(sample_data):
    assert template_tool_format(qwen3_tokenizer(sample_data)).name == "hermes"


def test_a_template_without_a_format_gets_hermes_and_one_with_another_is_unknown():
    assert {template_tool_format(tokenizer_with(template)).name for template in (CHAT_TEMPLATE, WITH_TOOLS)} == {
        "hermes"
    }
    others = [
        writing("[CALLS][{{ f | tojson }}]"),
        writing("<tool_call>{{ f.name }}: {{ f.arguments | tojson }}</tool_call>"),
        writing("<function={{ f.name }}>{{ f.arguments | tojson }}</function>"),
        writing("{{ f.name + f.arguments }}"),  # It takes the arguments only as a string.
        asking("Call a tool as Python would."),
    ]
    assert [template_tool_format(tokenizer) for tokenizer in others] == [None] * 5


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("title", ["007", "true", ' a "b" {c} <d>\n  é\n', '{"name": "x", "parameters": {}}', ""])
def test_a_call_reads_back_with_its_schemas_types(name, title):
    made = ToolCall("plot", {"title": title, "size": 7, "tags": ["a", "b"], "at": {"x": 1}, "bold": True})
    assert FORMATS[name].parse(f"Let me see. {FORMATS[name].write(made)}", SCHEMAS) == made


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_off_or_in_another_format_is_none_and_no_noise_raises(name):
    made, parse = ToolCall("plot", {"title": "a", "size": 7}), FORMATS[name].parse
    written = FORMATS[name].write(made)
    assert [parse(written[:end], SCHEMAS) for end in range(written.index("7") + 2)] == [None] * (written.index("7") + 2)
    others = [other.write(made) for other in FORMATS.values() if other.name != name]
    if name != "llama_json":  # It also reads the object within a Hermes call.
        assert [parse(text, SCHEMAS) for text in others] == [None] * 3
    rng, pieces = random.Random(0), [*written.replace("<", " <").split(), *others[0].split(), "[" * 3000]
    for _ in range(100):
        assert isinstance(parse("".join(rng.choices(pieces, k=8)), SCHEMAS), ToolCall | None)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("llama_json", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": "1"}}', {"a": "1"}),
        ("llama_json", '{"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}', {}),
        ("llama_json", '{"name": "Paris", "country": "France"}', None),
        ("qwen_xml", "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>", {"a": "1"}),
        ("qwen_xml", "<function=g></function><function=f></function>", {}),
        ("glm", "<tool_call>f</tool_call>", {}),
    ],
)
def test_calls_as_models_write_them(name, text, expected):
    assert FORMATS[name].parse(text, []) == (None if expected is None else ToolCall("f", expected))


@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_the_system_prompt_examples_and_history_are_all_in_one_format(name, is_set, services, tmp_path):
    """The format is the template's own, or it is set against a template that asks for another."""
    (tmp_path / "mine.py").write_text(TOOL_FILE)
    tool_format = FORMATS[name]
    tokenizer = (
        asking(FORMATS["glm" if name == "hermes" else "hermes"].instruction) if is_set else writing(WRITTEN[name])
    )
    examples = [
        {"role": "assistant", "content": "First. " + call("repeat", text="e1")},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "repeat", "arguments": {"text": "e2"}}}],
        },
    ]
    settings = services.settings() | {"agent.tools": f"[{tmp_path}/mine.py:repeat]"}
    settings |= {"agent.examples": json.dumps(examples), "agent.tool_format": name if is_set else "auto"}
    turn = tool_format.write(ToolCall("repeat", {"text": "12", "times": 2}))
    (episode,) = play(tmp_path, settings, [turn, "<answer>Paris</answer>"], tokenizer)
    assert observations(episode) == ["1212"] and episode.answer == "Paris"
    assert [episode.counts[key] for key in ("turns", "calls", "valid_calls", "rewritten_tokens")] == [2, 1, 1, 0]
    opening = tokenizer.decode(episode.rows[0].prompt_ids)
    assert formats_shown_in(opening) == [tool_format] and tool_format.instruction.strip() in opening
    first, second = (tool_format.write(ToolCall("repeat", {"text": text})) for text in ("e1", "e2"))
    assert second in opening and (examples[0]["content"] if name == "hermes" else f"First. {first}") in opening
    assert ("Your tools:" in opening) == is_set


def test_llamas_errors_name_its_key_and_a_call_drafted_in_reasoning_is_not_run(services, tmp_path):
    (tmp_path / "mine.py").write_text(TOOL_FILE)
    settings = services.settings() | {"agent.tools": f"[{tmp_path}/mine.py:repeat]"}
    replies = ['{"name": "repeat", "parameters": [1]}', '<think>{"name": "repeat", "parameters": {}}</think>Paris']
    (episode,) = play(tmp_path, settings, replies, writing(WRITTEN["llama_json"]))
    assert observations(episode) == ["Error: `parameters` must be a JSON object."] and episode.counts["calls"] == 1


def test_a_system_prompt_of_ones_own_is_told_a_format_that_was_set():
    config = Config()
    config.data.system, config.agent.tool_format = "Be brief.", "glm"
    system, _ = AgentPrompts(config, tokenizer_with(CHAT_TEMPLATE), SCHEMAS).opening(Problem("?", "", ""))
    assert system["content"].startswith("Be brief.\n\n") and formats_shown_in(system["content"]) == [FORMATS["glm"]]


@pytest.mark.parametrize(
    "shown",
    [
        "{{ m.content }}",
        "{% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}",
    ],
)
def test_reasoning_that_the_prompt_opened_stays_whole_in_the_history(shown):
    tokenizer = tokenizer_with(WITH_TOOLS.replace("{{ m.content }}", shown).replace("{{ '' }}", "<think>\n{{ '' }}"))
    history = History(ChatFormat(tokenizer, Config(), SCHEMAS), [{"role": "user", "content": "?"}])
    history.add_reply(Row(history.ids, tokenizer("why\n</think>\n\nso", return_tensors="np")["input_ids"][0]), ())
    assert history.add_observations([{"role": "tool", "content": "4"}]) == 0
    assert "assistant\n<think>\nwhy\n</think>\n\nso<|end|>" in tokenizer.decode(history.ids)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (call("a", x=1) + call("b", y="}"), ToolCall("b", {"y": "}"})),
        ('<tool_call> {"name": "a"} and <tool_call>{"name": "b"}', ToolCall("a", {})),
        ('<tool_call>{"name": "a", "arguments": "{\\"x\\": 1}"}</tool_call>', ToolCall("a", {"x": 1})),
        ('<tool_call>{"function": {"name": "a", "arguments": {"x": 1}}}</tool_call>', ToolCall("a", {"x": 1})),
        ('<tool_call>{"name": "a", "arguments": {"x": 1}</tool_call>', None),
        ('<tool_call>{"name": "a", "argu', None),
        ('{"name": "a"} <answer>b</answer>', None),
        ("<tool_call>[1]</tool_call>", None),
        ("<tool_call>" + '{"a":' * 100_000, None),
    ],
    ids=range(9),
)
def test_a_hermes_call_is_the_last_closed_one_or_else_the_first_object(text, expected):
    assert parse_hermes_call(text) == expected


def test_a_call_is_found_after_any_noise_and_no_noise_raises():
    rng, pieces = random.Random(0), ["<tool_call>", "</tool_call>", "{", "}", '"', '"name"', ":", "[", "\\", "1", " "]
    for _ in range(2000):
        noise = "".join(rng.choices(pieces, k=rng.randrange(12)))
        parse_hermes_call(noise)
        value = noise.replace("<", "")
        assert parse_hermes_call(noise + call("f", x=value)) == ToolCall("f", {"x": value})
