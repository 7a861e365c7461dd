"""Which attention rank a request goes to, on a server with data-parallel attention."""

import asyncio
import copy
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from megarl.core.records import Sampling
from megarl.core.system.network import LOOPBACK
from megarl.engines.ports import free_port_block
from megarl.engines.sglang.attention_ranks import AttentionRanks
from megarl.engines.sglang.engine import SglangEngine
from tests.engines.helpers import PROMPT, settings_for
from tests.engines.test_contract import Harness
from tests.support import oracle

SYSTEM = list(range(100))


def rank_of(ranks, prompt, starts_group=False):
    with ranks.route(prompt, starts_group) as rank:
        return rank


def test_samples_and_turns_follow_their_prompt_and_groups_are_spread():
    ranks, prompts = AttentionRanks(4), [SYSTEM + [n] * (1 + n % 3) for n in range(12)]
    first = [rank_of(ranks, prompt, starts_group=True) for prompt in prompts]
    assert Counter(first) == dict.fromkeys(range(4), 3)
    for turns in ([], [7], [7, 8, 9]):
        assert [rank_of(ranks, prompt + turns) for prompt in reversed(prompts)] == first[::-1]


def test_a_new_group_goes_to_the_least_busy_rank_even_if_its_prompt_is_known():
    ranks = AttentionRanks(2)
    busy = rank_of(ranks, SYSTEM)
    with ExitStack() as in_flight:
        assert {in_flight.enter_context(ranks.route([*SYSTEM, n])) for n in range(3)} == {busy}
        assert {rank_of(ranks, [n]) for n in range(1, 5)} == {1 - busy}
        assert rank_of(ranks, SYSTEM, starts_group=True) == rank_of(ranks, SYSTEM) == 1 - busy


def test_only_the_prompts_that_were_not_used_for_longest_are_forgotten():
    ranks = AttentionRanks(7)
    kept = rank_of(ranks, [0, 0])
    for n in range(1, 5000):
        rank_of(ranks, [n, n])
        assert rank_of(ranks, [0, 0, n]) == kept
    assert len(ranks._rank_of) == ranks._lengths.total() == 4096


@pytest.fixture(scope="module", params=[(2, 1, 261), (4, 2, 261), (4, 4, 320)], ids=str)
def harness(request, tiny, tmp_path_factory):
    """A real server with two attention ranks. SGLang pads a vocabulary of 261."""
    tp, ep, vocabulary = request.param
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 1024}
    model, block = tiny("qwen3_moe", vocab_size=vocabulary, **sizes), free_port_block(LOOPBACK, 0)
    settings = settings_for(model, tmp_path_factory.mktemp("server"))
    engine = SglangEngine(replace(settings, tp=tp, ep=ep, attention_dp=2, ports=(block[-1], block[0])))
    harness = Harness(engine, model)
    try:
        harness.call("start")
        harness.connect(tp)
        yield harness
    finally:
        harness.call("stop")


def result(harness, future):
    """Return the future's result, or fail if the server is lost. A request would wait for its replacement."""
    lost = harness.submit(harness.engine.wait_until_lost())
    wait([future, lost], return_when=FIRST_COMPLETED)
    assert lost.cancel(), lost.exception()
    return future.result()


@pytest.fixture
def replies(harness, monkeypatch):
    """The `meta_info` of each response."""
    post, seen = harness.engine.server.post, []

    async def recording_post(route, **body):
        reply = await post(route, **body)
        seen.extend([reply["meta_info"]] if route == "generate" else [])
        return reply

    monkeypatch.setattr(harness.engine.server, "post", recording_post)
    return seen


@pytest.mark.full
@pytest.mark.xdist_group("attention ranks")
def test_a_real_server_finds_each_prefix_in_its_cache_and_matches_transformers(harness, replies):
    engine = harness.engine

    async def episode(prompt, seed):
        first = await engine.generate(prompt, Sampling(4), seed)
        return [first, await engine.generate(np.concatenate([prompt, first.output_ids, PROMPT[:3]]), Sampling(4), seed)]

    async def group(prompt):
        await engine.prefill(prompt)
        return [row for rows in await asyncio.gather(*(episode(prompt, seed) for seed in range(3))) for row in rows]

    groups = [harness.submit(group(PROMPT + n)) for n in range(1, 4)]
    assert harness.gap([row for group in groups for row in result(harness, group)]) < 1e-4
    assert {reply["dp_rank"] for reply in replies} == {0, 1}
    # The three prefills find nothing. A sample finds the prompt, and a second turn the first response too.
    assert Counter(reply["cached_tokens"] for reply in replies) == {0: 3, len(PROMPT) - 1: 9, len(PROMPT) + 3: 9}


@pytest.mark.full
@pytest.mark.xdist_group("attention ranks")
def test_a_push_under_load_reaches_both_ranks_and_each_token_has_its_versions_logprob(harness, replies):
    harness.push(version=1)
    prompts, models = [PROMPT, PROMPT[9:]], {1: copy.deepcopy(harness.model)}
    running = harness.sample(Sampling(60), range(2), prompts)
    result(harness, harness.sample(Sampling(2), [0], prompts))  # The running requests advance meanwhile.
    harness.change_weights()
    harness.push(version=2)
    models[2] = harness.model
    for row in result(harness, running):
        scores = {v: oracle.score(m, row.prompt_ids.tolist(), row.output_ids.tolist())[0] for v, m in models.items()}
        expected = np.array([scores[version][n] for n, version in enumerate(row.versions)])
        assert set(row.versions) == {1, 2} and np.abs(expected - row.logprobs).max() < 2e-4
    assert {reply["dp_rank"] for reply in replies} == {0, 1}
