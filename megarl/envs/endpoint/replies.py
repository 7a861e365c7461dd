"""Finds the sampled reply that a request's messages continue, whatever the client has done to its form."""

import json
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from megarl.core.records import Messages
from megarl.data.messages import REASONING_FIELDS
from megarl.envs.agent.tool_calls import Schemas
from megarl.envs.endpoint.protocol import joined_parts
from megarl.envs.history import History


@dataclass
class _Node:
    """One message of a conversation, as clients see it."""

    children: dict[Hashable, "_Node"] = field(default_factory=dict)
    # If the policy wrote it: each time that it did, and the conversation up to there.
    sampled: list[tuple[dict[str, Any], History]] = field(default_factory=list)


class ReplyTree:
    """The conversations of one episode. Retries and branches share the nodes of their common messages."""

    def __init__(self) -> None:
        self._roots: dict[str, _Node] = {}  # By the tools, which are part of the prompt.

    def follow(self, messages: Messages, tools: Schemas) -> tuple[_Node, History | None, int]:
        """Return the last message's node, the conversation up to the last sampled reply, and its length in messages."""
        node, deepest, length = self._roots.setdefault(json.dumps(tools), _Node()), None, 0
        for number, message in enumerate(messages, 1):
            node = _child(node, message)
            if node.sampled:
                deepest, length = node, number
        if deepest is None:
            return node, None, 0
        # Replies that differ only in reasoning or in their tokens share a node. The client may have kept what tells.
        marks = _marks(messages[length - 1])
        _, history = max(reversed(deepest.sampled), key=lambda sampled: len(_marks(sampled[0]) & marks))
        return node, history.branch(), length

    def add(self, parent: _Node, reply: dict[str, Any], history: History) -> None:
        """Record a reply to the messages that `follow` gave `parent` for."""
        _child(parent, reply).sampled.append((reply, history))


def _child(node: _Node, message: dict[str, Any]) -> _Node:
    key = _identity(message)
    return node.children.get(key) or node.children.setdefault(key, _Node())


def _identity(message: dict[str, Any]) -> Hashable:
    """Return what a message says. Clients drop a reply's reasoning, trim its text and rewrite its calls' JSON."""
    role, content = str(message.get("role")), joined_parts(message) or ""
    if role != "assistant":
        return role, str(content), str(message.get("name"))
    return role, str(content).strip(), *(_call_identity(call.get("function")) for call in _calls(message))


def _call_identity(function: Any) -> str:
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        arguments = function["arguments"]
        function = [function["name"], json.loads(arguments or "{}") if isinstance(arguments, str) else arguments]
    return json.dumps(function, sort_keys=True)


def _marks(reply: dict[str, Any]) -> set[str]:
    marks = [reply.get("content"), *map(reply.get, REASONING_FIELDS), *(call.get("id") for call in _calls(reply))]
    return {str(mark) for mark in marks if mark}


def _calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
