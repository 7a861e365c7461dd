"""Measures the endpoint's CPU time for a call, with 256 concurrent episodes and a policy that answers at once."""

import asyncio
import json
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import aiohttp
import numpy as np

from megarl.checkpoint.model_folder import open_without_weights
from megarl.config.schema import Config
from megarl.core.records import Ints, Row, Sampling
from megarl.envs.endpoint.formats import ClientFormat
from megarl.envs.endpoint.server import Access, Endpoint
from megarl.envs.endpoint.session import Session
from tools.benchmarks.figures import format_range

MODEL, EPISODES = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Search.", "parameters": PARAMETERS}}]


class CallingSampler:
    """A mock policy that writes a sentence and a tool call."""

    def __init__(self, tokenizer: Any) -> None:
        call = json.dumps({"name": "search", "arguments": {"query": "the capital of France"}})
        self._ids = np.array(tokenizer.encode(f"I will look it up.\n<tool_call>\n{call}\n</tool_call><|im_end|>"))

    async def prefill(self, prompt_ids: Ints) -> None:
        pass

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        return Row(prompt_ids, self._ids)


def measure_all(repeats: int) -> Iterator[str]:
    """Yield the mean time of a call in episodes of several lengths."""
    tokenizer = open_without_weights(MODEL, "the benchmark's model").load_tokenizer()
    for turns in (4, 16, 64):
        milliseconds = [1000 * asyncio.run(_seconds_per_call(tokenizer, turns)) for _ in range(repeats)]
        yield f"{turns} turns: {format_range(milliseconds)} ms a call"


async def _seconds_per_call(tokenizer: Any, turns: int) -> float:
    formats, sampler, endpoint = ClientFormat(Config(), tokenizer), CallingSampler(tokenizer), Endpoint("policy")
    sampling = Sampling(64, stop_ids=(tokenizer.eos_token_id,))
    sessions = [Session(formats, sampler, sampling, None, 1 << 20) for _ in range(EPISODES)]
    await endpoint.start()
    # The clients have a process of their own, so that this one's CPU time is the endpoint's.
    with ExitStack() as stack, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        accesses = [stack.enter_context(endpoint.admitting(session.complete)) for session in sessions]
        started = time.process_time()
        await asyncio.wrap_future(clients.submit(_run_agents, accesses, turns))
        seconds = time.process_time() - started
    await endpoint.stop()
    assert all(len(session.rows) == turns and not session.counts["rewritten_tokens"] for session in sessions)
    return seconds / EPISODES / turns


def _run_agents(accesses: list[Access], turns: int) -> None:
    async def agent(access: Access) -> None:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {access.api_key}"}) as http:
            for turn in range(turns):
                response = await http.post(
                    f"{access.base_url}/chat/completions", json={"messages": messages, "tools": TOOLS}
                )
                reply = (await response.json())["choices"][0]["message"]
                result = {
                    "role": "tool",
                    "tool_call_id": reply["tool_calls"][0]["id"],
                    "content": f"word {turn} " * 100,
                }
                messages += [reply, result]

    async def run_all() -> None:
        await asyncio.gather(*map(agent, accesses))

    asyncio.run(run_all())
