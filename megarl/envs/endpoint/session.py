"""Answers one client's calls, and records each as a row.

Where a call's messages continue an earlier reply, its prompt continues the ids that were sampled. Only the messages
after that reply are tokenized, and the trainer's prefix tree finds the history that the rows share.
"""

import asyncio
import zlib
from collections import Counter
from dataclasses import replace

from jinja2 import TemplateError

from megarl.core.errors import UserError
from megarl.core.records import Messages, Row, Sampling
from megarl.core.seeds import derive_seed
from megarl.envs.endpoint.formats import ClientFormat
from megarl.envs.endpoint.protocol import ApiError, ChatRequest, Choice
from megarl.envs.endpoint.replies import ReplyTree
from megarl.envs.environment import Sampler
from megarl.envs.history import History


class Session:
    """The calls of one episode. They are sampled with `sampling`, which a request can only end sooner."""

    def __init__(
        self, formats: ClientFormat, sampler: Sampler, sampling: Sampling, seed: int | None, context: int
    ) -> None:
        self._formats, self._sampler, self._sampling, self._seed = formats, sampler, sampling, seed
        self._context, self._tree = context, ReplyTree()
        self._asked: Counter[int] = Counter()  # How often each prompt has been sampled, by its checksum.
        self._rows: dict[tuple[int, ...], Row] = {}
        self._rounds = 0  # The longest chain of answered calls in which each began after the one before it ended.
        self.messages: Messages = []  # The latest call's messages, and its reply.
        self.sampler_error: Exception | None = None  # The client cannot mend this, so the run must learn of it.
        self.counts: Counter[str] = Counter(overflowed=0, rewritten_tokens=0)

    @property
    def rows(self) -> list[Row]:
        """The row of each answered call, in the order of the calls. Those made at once are sorted by their prompts."""
        return [self._rows[key] for key in sorted(self._rows)]

    async def complete(self, request: ChatRequest) -> list[Choice]:
        """Sample the replies to a request. Raise ApiError if it cannot be made a prompt."""
        tools = request.offered_tools
        node, history, known = self._tree.follow(request.messages, tools)
        try:
            if history is None:
                history = self._formats.begin(request.messages, tools)
            else:
                self.counts["rewritten_tokens"] += self._formats.extend(history, request.messages[known:])
            sampling = self._sampling_for(request, len(history.ids))
        except (UserError, TemplateError, TypeError) as error:
            raise ApiError(str(error), "invalid_value", "messages") from None
        branches = [history.branch() for _ in range(request.n or 1)]
        choices = await asyncio.gather(*(self._sample(request, branch, sampling) for branch in branches))
        for choice, branch in zip(choices, branches, strict=True):
            if request.parallel_tool_calls is False and len(calls := choice.message.get("tool_calls", ())) > 1:
                del calls[1:]  # The client never sees the others, so no later prompt may continue their ids.
            else:
                self._tree.add(node, choice.message, branch)
        self.messages = [*request.messages, choices[0].message]
        return choices

    def _sampling_for(self, request: ChatRequest, prompt_tokens: int) -> Sampling:
        if (room := self._context - prompt_tokens) < 1:
            self.counts["overflowed"] = 1
            raise ApiError(
                f"This model's maximum context length is {self._context} tokens, and the prompt has {prompt_tokens}.",
                "context_length_exceeded",
                "messages",
            )
        stops = (*self._sampling.stop_strings, *request.stop_strings)
        if request.offered_tools:  # The format is looked up in any case, so that an unknown one is refused now.
            after_call = self._formats.tool_format.stop_strings
            # A model that reasons may draft a call there, which must not end its reply.
            stops += after_call if request.parallel_tool_calls is False and not self._formats.has_reasoning else ()
        limit = min(self._sampling.max_new_tokens, request.token_limit or room, room)
        return replace(self._sampling, max_new_tokens=limit, stop_strings=stops)

    async def _sample(self, request: ChatRequest, history: History, sampling: Sampling) -> Choice:
        checksum = zlib.crc32(history.ids.tobytes())
        self._asked[checksum] += 1
        key = len(history.ids), checksum, self._asked[checksum]
        seed = derive_seed(self._seed or 0, *key)
        own_round = self._rounds + 1
        try:
            row = await self._sampler.generate(history.ids, sampling, None if self._seed is None else seed)
        except Exception as error:
            self.sampler_error = error
            raise
        self._rows[own_round, *key] = row
        self._rounds = max(self._rounds, own_round)
        text = history.add_reply(row, sampling.stop_ids, cut_before=request.stop_strings)
        message = self._formats.reply(self._formats.reader.cut_after_stop(text), row, request.offered_tools, seed)
        return Choice(row, message)
