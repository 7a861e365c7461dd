"""The endpoint as the real `openai` client sees it, in front of a scripted policy."""

import asyncio
import json
from contextlib import asynccontextmanager

import numpy as np
import openai
import pytest

from megarl.config.schema import Config
from megarl.core.records import Row, Sampling
from megarl.envs.agent.tool_calls import ToolCall
from megarl.envs.agent.tool_formats import FORMATS
from megarl.envs.endpoint.formats import ClientFormat
from megarl.envs.endpoint.server import Endpoint
from megarl.envs.endpoint.session import Session
from tests.support.agents import call, qwen3_tokenizer, tokenizer_with
from tests.support.tiny import CHAT_TEMPLATE

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS, "strict": True}}]
ASK = [{"role": "user", "content": "Q"}]


class Policy:
    """Gives the replies in turn. It spells a word that the tokenizer has one token for, as no encoding would."""

    def __init__(self, tokenizer, replies):
        self.tokenizer, self.replies, self.asked = tokenizer, list(replies), []

    async def generate(self, prompt_ids, sampling, seed):
        self.asked.append((sampling, seed))
        ids = [n for piece in self.replies.pop(0).split("¦") for n in self.tokenizer.encode(piece)]
        ends = (
            n for n in range(len(ids) + 1) if any(s in self.tokenizer.decode(ids[:n]) for s in sampling.stop_strings)
        )
        ids = ids[:end] if (end := next(ends, None)) else [*ids, self.tokenizer.eos_token_id]
        kept = ids[: sampling.max_new_tokens]
        return Row(prompt_ids, np.array(kept, np.int32), truncated=len(kept) < len(ids))


@pytest.fixture
def talk():
    """Return a function that runs `agent(create)` against the replies, and returns its result and the session."""

    def run(agent, replies, tokenizer=None, context=4000, tool_format="auto"):
        async def main():
            async with served(replies, tokenizer, context, tool_format) as (endpoint, session):
                with endpoint.admitting(session.complete) as access:
                    async with openai.AsyncOpenAI(base_url=access.base_url, api_key=access.api_key) as client:
                        return await agent(client.chat.completions), session

        return asyncio.run(main())

    return run


@asynccontextmanager
async def served(replies, tokenizer=None, context=4000, tool_format="auto"):
    tokenizer, config, endpoint = tokenizer or tokenizer_with(CHAT_TEMPLATE), Config(), Endpoint("policy")
    config.agent.tool_format = tool_format
    sampling = Sampling(400, temperature=0.7, stop_ids=(tokenizer.eos_token_id,))
    session = Session(ClientFormat(config, tokenizer), policy := Policy(tokenizer, replies), sampling, 1, context)
    session.policy, session.text = policy, tokenizer.decode
    await endpoint.start()
    try:
        yield endpoint, session
    finally:
        await endpoint.stop()


def extends(later, earlier):
    whole = np.concatenate([earlier.prompt_ids, earlier.output_ids])
    return later.prompt_ids[: len(whole)].tolist() == whole.tolist()


async def whole_or_streamed(completions, streams, **request):
    if not streams:
        return await completions.create(model="m", **request)
    async with completions.stream(model="m", stream_options={"include_usage": True}, **request) as stream:
        await stream.until_done()
        return stream.current_completion_snapshot


@pytest.mark.parametrize("streams", [False, True])
def test_reasoning_and_parallel_calls_come_apart_and_their_sampled_ids_are_continued(streams, talk, sample_data):
    tokenizer = qwen3_tokenizer(sample_data)
    tokenizer.add_tokens(["Adding"])
    odd = '<tool_call>{"name":"add",  "arguments":{"b":"é","a":1}}</tool_call>'

    async def agent(completions):
        first = await whole_or_streamed(completions, streams, messages=ASK, tools=TOOLS)
        message = first.choices[0].message
        # Like many clients, this one drops the reasoning and writes the arguments in its own way.
        calls = [
            {
                "id": c.id,
                "function": {"name": "add", "arguments": json.dumps(json.loads(c.function.arguments), indent=1)},
            }
            for c in message.tool_calls
        ]
        echoed = {"role": "assistant", "content": [{"type": "text", "text": message.content}], "tool_calls": calls}
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "<|im_end|>"} for c in calls]
        return first, await whole_or_streamed(completions, streams, messages=[*ASK, echoed, *results], tools=TOOLS)

    replies = [f"<think>\nHm.\n</think>\n\nAdd¦ing.\n{odd}\n{call('add', a=2)}", "Done"]
    (first, second), session = talk(agent, replies, tokenizer)
    message, rows = first.choices[0].message, session.rows
    assert (message.reasoning_content, message.content) == ("Hm.", "Adding.")
    assert [json.loads(c.function.arguments) for c in message.tool_calls] == [{"b": "é", "a": 1}, {"a": 2}]
    assert len({c.id for c in message.tool_calls}) == 2
    assert [each.choices[0].finish_reason for each in (first, second)] == ["tool_calls", "stop"]
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == tuple(
        map(len, (rows[0].prompt_ids, rows[0].output_ids))
    )
    assert session.text(rows[0].prompt_ids) == tokenizer.apply_chat_template(
        ASK, TOOLS, tokenize=False, add_generation_prompt=True
    )
    assert extends(rows[1], rows[0]) and session.counts["rewritten_tokens"] == 0
    assert rows[1].prompt_ids.tolist().count(tokenizer.eos_token_id) == 4  # The results' own spelling stays text.


def test_retries_and_branches_continue_their_own_reply(talk):
    tokenizer = tokenizer_with(CHAT_TEMPLATE)
    tokenizer.add_tokens(["Yes"])

    async def agent(completions):
        replies = [(await completions.create(model="m", messages=ASK)).choices[0].message for _ in range(3)]
        for reply, follow_up in zip([*replies, {"role": "assistant", "content": "Mine"}], "abcd", strict=True):
            await completions.create(model="m", messages=[*ASK, reply, {"role": "user", "content": follow_up}])

    _, session = talk(agent, ["<think>1</think>Y¦es", "<think>2</think>Yes", "N¦o ", *"wxyz"], tokenizer)
    by_output = {session.text(row.output_ids[:-1]): row for row in session.rows}
    for earlier, later in {"<think>1</think>Yes": "w", "<think>2</think>Yes": "x", "No ": "y"}.items():
        assert extends(by_output[later], by_output[earlier])
    assert "assistant\nMine<|end|>" in session.text(by_output["z"].prompt_ids)
    assert len({seed for _, seed in session.policy.asked}) == 7


def test_a_stop_string_is_trained_on_but_is_in_neither_the_reply_nor_the_next_prompt(talk):
    tokenizer = tokenizer_with(CHAT_TEMPLATE)
    tokenizer.add_tokens(["go\nObs"])

    async def agent(completions):
        reply = (await completions.create(model="m", messages=ASK, stop="\nObs")).choices[0].message
        await completions.create(model="m", messages=[*ASK, reply, *ASK])
        return reply.content

    content, session = talk(agent, ["Act: go\nObs: made up", "ok"], tokenizer)
    assert content == "Act: go" and session.text(session.rows[0].output_ids) == "Act: go\nObs"
    chat = [*ASK, {"role": "assistant", "content": content}, *ASK]
    assert session.text(session.rows[1].prompt_ids) == tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )


def test_the_runs_sampling_wins_and_a_client_can_only_end_sooner(talk):
    async def agent(completions):
        await completions.create(model="m", messages=ASK, temperature=0, top_p=0.1, max_tokens=9999, seed=5)
        return await completions.create(model="m", messages=ASK, max_completion_tokens=2, n=2)

    reply, session = talk(agent, ["abc", "def", "ghi"])
    sampling, _ = session.policy.asked[0]
    assert (sampling.temperature, sampling.top_p, sampling.max_new_tokens) == (0.7, 1.0, 400)
    assert [(c.message.content, c.finish_reason) for c in reply.choices] == [("de", "length"), ("gh", "length")]
    assert len(session.rows) == 3


def test_a_call_that_is_drafted_in_the_reasoning_ends_nothing_and_a_hidden_one_is_in_no_prompt(talk):
    async def agent(completions):
        request = {"model": "m", "tools": TOOLS, "parallel_tool_calls": False}
        reply = (await completions.create(messages=ASK, **request)).choices[0].message
        await completions.create(messages=[*ASK, reply, {"role": "tool", "content": "r"}], **request)
        return [each.function.arguments for each in reply.tool_calls]

    written = f"<think>{call('add', a=1)}</think>{call('add', a=2)}{call('add', a=3)}"
    arguments, session = talk(agent, [written, "ok"], tokenizer_with("{# </think> #}" + CHAT_TEMPLATE))
    assert arguments == ['{"a": 2}'] and '"a": 3' not in session.text(session.rows[1].prompt_ids)


def test_rows_are_in_the_order_of_the_calls_and_a_spelled_token_can_be_a_stop(talk):
    async def agent(completions):
        parts = [{"type": "text", "text": text} for text in ("A long", "page")]
        await completions.create(model="m", messages=[{"role": "user", "content": parts}], max_tokens=1)
        return (await completions.create(model="m", messages=ASK, stop="<|start|>")).choices[0].message.content

    content, session = talk(agent, ["Yes", "A<¦|start|>B"])
    assert content == "A" and [row.truncated for row in session.rows] == [True, False]
    assert "A long\npage" in session.text(session.rows[0].prompt_ids)


@pytest.mark.parametrize("name", FORMATS)
def test_a_template_without_tools_is_told_of_them_and_each_format_gives_all_its_calls(name, talk):
    calls = [ToolCall("add", {"a": 1, "b": '{"name": "x"}'}), ToolCall("add", {"a": 2})]
    written = "\n".join(map(FORMATS[name].write, calls))

    async def agent(completions):
        reply = (await completions.create(model="m", messages=ASK, tools=TOOLS)).choices[0].message
        results = [{"role": "tool", "tool_call_id": each.id, "content": "r"} for each in reply.tool_calls]
        await completions.create(
            model="m", messages=[{"role": "developer", "content": "S"}, *ASK, reply, *results], tools=TOOLS
        )
        single = await completions.create(model="m", messages=ASK, tools=TOOLS, parallel_tool_calls=False)
        return reply, single.choices[0].message

    (reply, single), session = talk(agent, [written, "ok", written], tool_format=name)
    assert [json.loads(each.function.arguments) for each in reply.tool_calls] == [each.arguments for each in calls]
    assert reply.content is None and len(single.tool_calls) == 1
    prompt = session.text(session.rows[1].prompt_ids)
    assert prompt.startswith("<|start|>system\nS\n\nTo use a tool") and json.dumps(TOOLS[0]["function"]) in prompt
    assert written in prompt and "r\n</tool_response>\n<tool_response>\nr" in prompt


@pytest.mark.parametrize(
    ("request_", "param", "code"),
    [
        ({"messages": []}, "messages", "invalid_value"),
        ({"messages": [{"role": "robot", "content": "Q"}]}, "messages", "invalid_value"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages",
            "invalid_value",
        ),
        ({"messages": [{"role": "user", "content": "Q" * 99}], "stream": True}, "messages", "context_length_exceeded"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice", "unsupported_parameter"),
        ({"response_format": {"type": "json_object"}}, "response_format", "unsupported_parameter"),
        ({"tools": [{"type": "web_search"}]}, "tools", "unsupported_parameter"),
        ({"max_tokens": 0}, "max_tokens", "invalid_value"),
    ],
)
def test_what_cannot_be_honoured_is_an_error_in_openais_shape(request_, param, code, talk):
    async def agent(completions):
        with pytest.raises(openai.BadRequestError) as refusal:
            await completions.create(**{"model": "m", "messages": ASK} | request_)
        return refusal.value

    error, session = talk(agent, [], context=99)
    assert (error.type, error.param, error.code, session.rows) == ("invalid_request_error", param, code, [])


def test_a_wrong_key_another_episodes_and_an_expired_one_are_refused():
    async def ask(base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            try:
                return (await client.chat.completions.create(model="m", messages=ASK)).choices[0].message.content
            except openai.AuthenticationError as error:
                return error.code

    async def main():
        async with served(["A"]) as (endpoint, session):
            with endpoint.admitting(session.complete) as own, endpoint.admitting(session.complete) as other:
                assert own.base_url.startswith("http://127.0.0.1:") and own.base_url != other.base_url
                answers = [await ask(own.base_url, key) for key in ("sk-wrong", other.api_key, own.api_key)]
            return [*answers, await ask(own.base_url, own.api_key)]

    assert asyncio.run(main()) == ["invalid_api_key", "invalid_api_key", "A", "invalid_api_key"]
