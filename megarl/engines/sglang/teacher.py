"""The client of an SGLang server that someone else runs, and that gives a teacher's log-probs."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from itertools import batched
from typing import Any

import numpy as np

from megarl.core.errors import ServiceError, UserError
from megarl.core.records import Floats, Row
from megarl.core.web.client import Reply, RequestLimits, Service, bearer, probe

_SETTINGS = "teacher.url and TEACHER_API_KEY"
_IN_FLIGHT = 32  # From each rank. More would only wait in the server's queue, and time out there.
_TOKENS_PER_CHECK = 8192


class _Teacher:
    def __init__(self, url: str, timeout_seconds: float) -> None:
        limits = RequestLimits(timeout_seconds, attempts=4, backoff_seconds=1, per_second=1e6, reply_bytes=2**28)
        url = url.rstrip("/").removesuffix("/v1")
        self._service = Service("The teacher's server", url, limits, bearer("TEACHER_API_KEY"))
        self._slots = asyncio.Semaphore(_IN_FLIGHT)

    async def logprobs(self, row: Row, **options: Any) -> Floats:
        ids, first = [*row.prompt_ids.tolist(), *row.output_ids.tolist()], len(row.prompt_ids)
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
        async with self._slots:
            reply = await self._post("/generate", body | {"logprob_start_len": first - 1} | options)
        scored = (reply.get("meta_info") or {}).get("input_token_logprobs", [])[1:]  # The first token has none.
        logprobs = np.array([logprob for logprob, *_ in scored], np.float32)
        if len(logprobs) != len(row.output_ids) or not np.isfinite(logprobs).all():
            raise ServiceError(f"The teacher's server did not score each of a row's {len(ids)} tokens")
        return logprobs

    async def texts(self, tokens: list[list[int]]) -> Any:
        return (await self._post("/detokenize", {"tokens": tokens, "skip_special_tokens": False})).get("text")

    async def aclose(self) -> None:
        await self._service.close()

    async def _post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        return await self._service.call(Reply.json, "POST", route, json=body)


async def teacher_logprobs(url: str, rows: Sequence[Row], timeout_seconds: float) -> list[Floats]:
    """Return the teacher's log-prob of each output token of the rows. Raise ServiceError if the server fails."""
    async with aclosing(_Teacher(url, timeout_seconds)) as teacher:
        return await asyncio.gather(*map(teacher.logprobs, rows))


async def check_teacher_server(url: str, tokenizer: Any, vocabulary: int) -> None:
    """Raise UserError unless the server spells every token as the policy does, and can score the policy's last id."""

    async def check(teacher: _Teacher) -> bool:
        for numbers in batched(range(len(tokenizer)), _TOKENS_PER_CHECK):
            tokens = [[number] for number in numbers]
            for number, own, theirs in zip(numbers, tokenizer.decode(tokens), await teacher.texts(tokens), strict=True):
                if own != theirs:
                    raise UserError(
                        f"teacher.url: the server's tokenizer is not that of model.path: id {number} is {own!r} in "
                        f"the policy's, and {theirs!r} in the server's. Serve a teacher with the same tokenizer."
                    )
        # Here SGLang refuses an id beyond its vocabulary. As an input, that would kill it.
        await teacher.logprobs(Row(np.zeros(1, int), np.zeros(1, int)), token_ids_logprob=[vocabulary - 1])
        return True

    async with aclosing(_Teacher(url, timeout_seconds=60)) as teacher:
        if not await probe(check(teacher), _SETTINGS):
            raise UserError("teacher.url: the server is too busy or too broken to have its tokenizer checked.")
