"""When and where a pass's micro-batches are packed."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

from tests.support.ranks import run_ranks

# The micro-batches in the order in which the interleaved schedule asks for them, with two stages of two chunks.
INTERLEAVED = [0, 1, 0, 1, 2, 3, 2, 3, 4, 5, 4, 5]


def load_in_order(order):
    """Return the micro-batches as they were packed, and how many were packed after each load."""
    from megarl.trainer.batching import loader

    packed, progress, is_packed = [], [], [threading.Event() for _ in range(6)]

    def pack_rows(row_numbers, *_):
        assert threading.current_thread() is not threading.main_thread()
        packed.extend(row_numbers)
        is_packed[row_numbers[0]].set()
        return row_numbers

    model = SimpleNamespace(chunks=[None] * 2)
    batches = loader.MicroBatchLoader([[n] for n in range(6)], dict.fromkeys(range(6)), model, True, nullcontext)
    with (
        mock.patch.multiple(loader, pack_rows=pack_rows, upload=lambda rows, *_: rows),
        batches.prefetching() as load,
    ):
        for number in order:
            assert load(number) == [number]
            assert is_packed[min(number + 1, 5)].wait(60), "the next one is packed before it is asked for"
            progress.append(len(packed))
    return packed, progress


def test_each_microbatch_is_packed_once_and_one_ahead_of_the_model():
    ((packed, progress),) = run_ranks(1, load_in_order, INTERLEAVED)
    assert packed == [0, 1, 2, 3, 4, 5] and progress == [2, 3, 3, 3, 4, 5, 5, 5, 6, 6, 6, 6]
