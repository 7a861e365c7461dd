"""Times 256 concurrent episodes of the research agent, with a mock search service that takes one second."""

import asyncio
import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from aiohttp import web

from megarl.checkpoint.model_folder import open_model
from megarl.config.schema import Config
from megarl.core.records import Ints, Problem, Row, Sampling, Task
from megarl.engines.ports import free_ports
from megarl.envs.agent.environment import Agent
from megarl.rewards.scorer import open_scorer
from tools.benchmarks.figures import format_range

EPISODES, CALLS = 256, 3


class SearchingSampler:
    """A mock policy that calls `search` at once. Every query is new, so the cache answers none."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._numbers = tokenizer, itertools.count()

    async def prefill(self, prompt_ids: Ints) -> None:
        pass

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        call = json.dumps({"name": "search", "arguments": {"query": f"query {next(self._numbers)}"}})
        return Row(prompt_ids, np.array(self._tokenizer.encode(f"<tool_call>{call}</tool_call>")))


def measure_all(repeats: int) -> Iterator[str]:
    """Yield the time of a turn at the default rate limit and at a high one."""
    os.environ["SERPER_KEY_ID"] = "mock-key"
    tokenizer = open_model("HuggingFaceTB/SmolLM2-135M-Instruct", "the benchmark's model").load_tokenizer()
    for rate in (Config().tools.per_second, 1000):
        seconds = [asyncio.run(_seconds_per_turn(tokenizer, rate)) for _ in range(repeats)]
        yield f"tools.per_second={rate:g}: {format_range(seconds)} s a turn"


async def _mock_search(request: web.Request) -> web.Response:
    await asyncio.sleep(1)
    return web.json_response(
        {"organic": [{"title": "A title", "link": "https://a.test", "snippet": "word " * 25}] * 10}
    )


async def _seconds_per_turn(tokenizer: Any, rate: float) -> float:
    app, config, (port,) = web.Application(), Config(), free_ports(1)
    app.router.add_post("/", _mock_search)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
    config.tools.search_url, config.tools.per_second = f"http://127.0.0.1:{port}/", rate
    config.agent.max_turns, config.reward.name = CALLS + 1, "f1"
    async with open_scorer(config.reward) as scorer:
        with tempfile.TemporaryDirectory() as config.tools.cache:
            agent, started = Agent(config, tokenizer, scorer, 8192), time.perf_counter()
            task = Task(Problem("A question?", "yes", ""), np.zeros(1, int), 0, EPISODES, Sampling(64), None)
            (group,) = await agent.run(task, SearchingSampler(tokenizer))
            seconds = time.perf_counter() - started
    assert [episode.counts["valid_calls"] for episode in group.scored] == [CALLS] * EPISODES
    await agent.close()
    await runner.cleanup()
    return seconds / CALLS
