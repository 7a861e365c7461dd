"""The protocol between a reward process and its parent, which is a stream of length-prefixed pickles.

The parent sends the config, and gets None or the error from loading the reward. Then it sends numbered requests, and
gets replies with the same number. Records are sent as tuples, which pickle several times as fast as classes and arrays.
"""

import asyncio
import pickle
from dataclasses import fields
from operator import attrgetter
from typing import Any, BinaryIO

import numpy as np

from megarl.core.records import Problem, ReasoningMarkers, RewardContext, Score

# The replies that can come before a score.
STARTED = "started"
AWAITING = "awaiting"  # An `async def` reward has reached an `await`, so the process can take another request.

_LENGTH_BYTES = 8
_problem_values = attrgetter(*(field.name for field in fields(Problem)))
_marker_values = attrgetter(*(field.name for field in fields(ReasoningMarkers)))
_score_values = attrgetter(*(field.name for field in fields(Score)))


def encode(value: object) -> bytes:
    """Return the value's pickle, prefixed with its length."""
    data = pickle.dumps(value)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def receive(file: BinaryIO) -> bytes:
    """Return the next pickle, or empty bytes once the other end has closed."""
    return file.read(int.from_bytes(file.read(_LENGTH_BYTES)))


async def receive_value(reader: asyncio.StreamReader) -> Any:
    """Return the next value. Raise EOFError or ConnectionError once the other end has closed."""
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(length))


def encode_request(number: int, problem: Problem, response: str, context: RewardContext) -> bytes:
    """Return the message that asks for a response's score."""
    markers = _marker_values(context.reasoning) if context.reasoning else None
    ids = None if context.response_ids is None else np.asarray(context.response_ids, np.int32).tobytes()
    return encode((number, _problem_values(problem), response, context.prompt, markers, context.num_turns, ids))


def decode_request(data: bytes) -> tuple[int, Problem, str, RewardContext]:
    """Return the arguments of `encode_request` from the request's pickle."""
    number, problem, response, prompt, markers, num_turns, ids = pickle.loads(data)
    reasoning = ReasoningMarkers(*markers) if markers else None
    response_ids = None if ids is None else np.frombuffer(ids, np.int32)
    return number, Problem(*problem), response, RewardContext(prompt, reasoning, num_turns, response_ids)


def encode_reply(number: int, event: str | Score) -> bytes:
    """Return the message that reports STARTED, AWAITING or the score of a request."""
    return encode((number, event if isinstance(event, str) else _score_values(event)))


async def receive_reply(reader: asyncio.StreamReader) -> tuple[int, str | Score]:
    """Return the next reply's request number and event."""
    number, event = await receive_value(reader)
    return number, event if isinstance(event, str) else Score(*event)
