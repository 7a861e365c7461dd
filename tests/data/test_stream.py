"""The order in which training problems are drawn, also after a resume."""

import pytest

from megarl.core.errors import UserError
from megarl.core.records import DataCursor
from megarl.data.stream import PromptStream


def test_dropping_the_last_partial_step_drops_other_problems_each_epoch():
    stream = PromptStream(10, 0, True, 2, DataCursor(), multiple=4)
    order = [stream.problem_at(position) for position in stream.issue(99)]
    assert [len(order), len(set(order[:8])), len(set(order[8:]))] == [16, 8, 8] and set(order[:8]) != set(order[8:])


def test_each_epoch_is_another_order_and_the_last_step_is_short():
    stream = PromptStream(10, seed=0, shuffle=True, epochs=2, cursor=DataCursor())
    steps = [stream.issue(6) for _ in range(5)]
    assert [len(step) for step in steps] == [6, 6, 6, 2, 0]
    order = [stream.problem_at(position) for step in steps for position in step]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    other_seed = PromptStream(10, 1, True, None, DataCursor())
    assert order[10:] != order[:10] != [other_seed.problem_at(position) for position in range(10)]


def test_prompts_in_flight_at_a_save_are_issued_again():
    first = PromptStream(10, 0, True, 1, DataCursor())
    _in_flight, trained = first.issue(3), first.issue(3)
    second = PromptStream(10, 0, True, 1, first.mark_trained(trained))
    assert second.remaining == 7
    assert sorted([*trained, *second.issue(2), *second.issue(9)]) == list(range(10))
    with pytest.raises(UserError, match="trained on 10 problems"):
        PromptStream(9, 0, True, 1, first.cursor)
