"""Whole runs that train an agent written for the `openai` client, and `megarl serve`."""

import re
import signal

import openai
import pytest
from transformers import AutoTokenizer

from megarl import load_config
from tests.support import oracle
from tests.support.agents import write_calling_model
from tests.support.commands import Command, megarl, write_live_config
from tests.support.equality import assert_matches_oracle
from tests.support.tiny import read_jsonl, write_jsonl

AGENT = """
import asyncio, zlib
from openai import AsyncOpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]

async def agent(problem, base_url, api_key):
    chat = AsyncOpenAI(base_url=base_url, api_key=api_key).chat.completions

    async def turn(messages, follow_up):
        stream = ChatCompletionStreamState()
        async for chunk in await chat.create(model="m", messages=messages, tools=TOOLS, temperature=0.1, stream=True):
            stream.handle_chunk(chunk)
        reply = stream.current_completion_snapshot.choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Found"} for call in reply.tool_calls or []]
        return [*messages, reply.model_dump(), *(results or [{"role": "user", "content": follow_up}])]

    trunk = await turn([{"role": "user", "content": [{"type": "text", "text": problem.prompt}]}], "Go on")
    branches = await asyncio.gather(turn(trunk, "Left"), turn(trunk, "Right"))
    ends = [await turn(branch, "") for branch in branches]
    return zlib.crc32(str([end[-2]["content"] for end in ends]).encode()) % 5 / 4
"""


def continues(row, earlier):
    ids = earlier["prompt_ids"] + earlier["output_ids"]
    return row["prompt_ids"][: len(ids)] == ids


@pytest.mark.parametrize("engine", ["sglang", pytest.param("local", marks=pytest.mark.full)])
def test_a_branching_streaming_agent_with_tools_trains_as_separate_rows_would(engine, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    conf = write_live_config(tmp_path, model := write_calling_model(tmp_path / "model"))
    write_jsonl(tmp_path / "train.jsonl", [{"prompt": f"No answer to {n}"} for n in range(4)])
    settings = f"rollout.environment=external agent.function={tmp_path}/agent.py:agent rollout.engine={engine}"
    settings += " reward.path=null rollout.prompts=2 rollout.samples=3 run.steps=2 optim.lr=3e-3 optim.eps=1e-3"
    assert "the first prompt, as the agent gets it" in megarl("train", conf, *settings.split())

    lines, steps = (
        read_jsonl(tmp_path / "run/metrics.jsonl"),
        [*map(read_jsonl, sorted(tmp_path.glob("run/rollouts/*.jsonl")))],
    )
    assert [(line["agent/turns"], line["reward/failed"], line["rollout/logprob_gap"] < 1e-4) for line in lines] == [
        (5, 0, True)
    ] * 2
    assert sum(any(continues(row, earlier) for earlier in steps[0]) for row in steps[0]) == 4 * 6
    assert any("tool\nFound" in AutoTokenizer.from_pretrained(model).decode(row["prompt_ids"]) for row in steps[0])

    assert_matches_oracle(load_config(conf, settings.split()), steps)


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        ("hf", "local"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("adapter", "local"), ("adapter", "sglang"), ("checkpoint", "sglang")]
        ),
    ],
)
def test_serve_answers_as_transformers_does_and_ends_cleanly(kind, engine, tiny, tmp_path):
    served = plain = tiny()
    if kind != "hf":
        megarl("train", write_live_config(tmp_path, plain), *["lora.rank=4"] * (kind == "adapter"))
        served, plain = tmp_path / "run" / kind.replace("checkpoint", "checkpoints/step-000003"), tmp_path / "run/hf"
    messages, tokenizer = [{"role": "user", "content": "Hello"}], AutoTokenizer.from_pretrained(plain)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = oracle.load_hf(plain).generate(**prompt, max_new_tokens=12, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]

    with Command("serve", served, f"rollout.engine={engine}", "--port=0", "--api-key=mine") as command:
        url = next(found[0] for line in command.process.stdout if (found := re.search(r"http://127\S+/v1", line)))
        client = openai.OpenAI(base_url=url, api_key="mine")
        reply = client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=12)
        assert reply.choices[0].message.content == tokenizer.decode(expected).removesuffix(tokenizer.eos_token)
        assert [model.id for model in client.models.list()] == [str(served)]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
        with pytest.raises(openai.NotFoundError, match="Only /v1/chat/completions"):
            client.responses.create(model="any", input="Hello")
        command.process.send_signal(signal.SIGTERM)
        command.finish(0)
