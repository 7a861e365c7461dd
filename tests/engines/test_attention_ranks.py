"""Which attention rank a request goes to, on a server with data-parallel attention."""

import asyncio
from collections import Counter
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


@pytest.mark.full
@pytest.mark.parametrize(("tp", "ep", "vocabulary"), [(2, 1, 261), (4, 2, 261), (4, 4, 320)])
def test_a_real_server_finds_each_prefix_in_its_cache_and_matches_transformers(tp, ep, vocabulary, tiny, tmp_path):
    model = tiny("qwen3_moe", num_attention_heads=8, num_key_value_heads=4, vocab_size=vocabulary)
    block, replies = free_port_block(LOOPBACK, 0), []
    settings = replace(settings_for(model, tmp_path), tp=tp, ep=ep, attention_dp=2, ports=(block[-1], block[0]))
    engine = SglangEngine(replace(settings, max_length=256))

    async def episode(prompt, seed):
        first = await engine.generate(prompt, Sampling(4), seed)
        return [first, await engine.generate(np.concatenate([prompt, first.output_ids, PROMPT[:3]]), Sampling(4), seed)]

    async def group(prompt):
        await engine.prefill(prompt)
        return [row for rows in await asyncio.gather(*(episode(prompt, seed) for seed in range(3))) for row in rows]

    async def run():
        try:
            await engine.start()
            post = engine.server.post

            async def recording_post(route, **body):
                reply = await post(route, **body)
                replies.append(reply["meta_info"])
                return reply

            engine.server.post = recording_post
            groups = asyncio.gather(*(group(PROMPT + n) for n in range(3)))
            await asyncio.wait([groups, engine.server.lost], return_when=asyncio.FIRST_COMPLETED)
            assert groups.done(), engine.server.lost.result()
            return [row for rows in groups.result() for row in rows]
        finally:
            await engine.stop()

    rows, reference = asyncio.run(run()), oracle.load_hf(model).requires_grad_(False)
    for row in rows:
        expected = oracle.score(reference, row.prompt_ids.tolist(), row.output_ids.tolist(), 1.0)[0]
        np.testing.assert_allclose(row.logprobs, expected, atol=1e-4)
    assert {reply["dp_rank"] for reply in replies} == {0, 1}
    # The three prefills find nothing. A sample finds the prompt, and a second turn the first response too.
    assert Counter(reply["cached_tokens"] for reply in replies) == {0: 3, len(PROMPT) - 1: 9, len(PROMPT) + 3: 9}
