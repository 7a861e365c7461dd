"""A worker turns what the trainer's ranks send into its engine's requests, and leaves no rank waiting."""

import asyncio
from types import SimpleNamespace

import pytest

from megarl.core.errors import RunError, ServerLost
from megarl.core.records import GroupAddress
from megarl.engines.weight_receiver import WeightReceiver


def test_handles_are_loaded_together_in_tp_order_and_every_rank_gets_the_outcome():
    requests = []

    async def load_handles(handles, version):
        requests.append(handles)
        if len(requests) == 2:
            raise ServerLost("An SGLang server died.")

    async def run():
        receiver = WeightReceiver(SimpleNamespace(load_handles=load_handles), 3, timeout_seconds=60)

        async def rank(number):
            await receiver.load_handle(number, f"a{number}", 1)
            with pytest.raises(ServerLost):
                await receiver.load_handle(number, f"b{number}", 1)

        await asyncio.gather(*map(rank, (2, 0, 1)))

    asyncio.run(run())
    assert requests == [["a0", "a1", "a2"], ["b0", "b1", "b2"]]


def test_a_rank_that_gives_no_handle_is_named():
    with pytest.raises(RunError, match=r"TP rank 1 is stuck.*cluster\.timeout_minutes"):
        asyncio.run(WeightReceiver(None, 2, timeout_seconds=0.01).load_handle(0, "handle", 1))


def test_no_bucket_of_a_broken_update_reaches_the_next_server():
    received = []

    async def run():
        async def join_group(address, rank):
            pass

        async def receive(group, specs, version):
            received.append((group, specs))
            if len(received) == 2:
                receiver.reset()
            await asyncio.sleep(0)

        receiver = WeightReceiver(SimpleNamespace(join_group=join_group, receive=receive), 1, timeout_seconds=60)
        addresses = [GroupAddress(name, "127.0.0.1", 0, 2, "gloo") for name in ("first", "second")]
        await receiver.join_groups(addresses, 1, [(0, ["a"]), (1, ["b"]), (0, ["c"])])
        await receiver.receive(1)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run())
    assert received == [("first", ["a"]), ("second", ["b"])]
