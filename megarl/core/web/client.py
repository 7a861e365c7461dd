"""Calls to a web service: pooled, limited in time, rate and size, and tried again with back-off.

No error holds an address or a library's own text, since either can hold a key.
"""

import asyncio
import ipaddress
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiolimiter import AsyncLimiter
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential, wait_random

from megarl.core.errors import ServiceError, UserError
from megarl.core.printable import printable
from megarl.core.redaction import redact_secrets

_LONGEST_PAUSE = 300.0
# One call follows so many 429s with a Retry-After, of so many seconds in all, before they count as attempts.
_FREE_WAITS, _FREE_WAIT_SECONDS = 20, 600.0
_PROBE_SECONDS = 300.0
_CONNECTIONS = 512


class RetryableError(ServiceError):
    """Another attempt may succeed."""


class Busy(RetryableError):
    """The service is there, but is overloaded or slow."""


class RateLimited(Busy):
    """The service answered 429, and said how long to wait."""

    def __init__(self, message: str, seconds: float = 0.0) -> None:
        super().__init__(message)
        self.seconds = seconds


@dataclass(frozen=True)
class Limits:
    seconds: float
    attempts: int
    backoff_seconds: float
    per_second: float
    reply_bytes: int = 2**20


@dataclass(frozen=True)
class Reply:
    service: str
    status: int
    text: str

    def refusal(self) -> ServiceError:
        return ServiceError(f"{self.service} answered {self.status}: {' '.join(self.text.split())[:200]}")

    def json(self) -> dict[str, Any]:
        if self.status != 200:
            raise self.refusal()
        try:
            if isinstance(value := json.loads(self.text), dict):
                return value
        except (ValueError, RecursionError):
            pass
        raise RetryableError(f"{self.service} sent something other than a JSON object")


class Service:
    def __init__(self, name: str, url: str, limits: Limits, headers: dict[str, str]) -> None:
        self.name, self.url, self._limits, self._headers = name, url, limits, headers
        burst = max(limits.per_second, 1)
        self._rate = AsyncLimiter(burst, burst / limits.per_second)
        self._slots = asyncio.Semaphore(_CONNECTIONS)  # Waiting for one must not count as the service's time.
        self._paused_until = 0.0
        self._session: aiohttp.ClientSession | None = None

    async def call[T](self, read: Callable[[Reply], T], method: str, path: str = "", **request: Any) -> T:
        """`read` gets each reply but a 408, 429 or 5xx, and raises RetryableError to have the request sent again."""
        waits: list[float] = []

        async def attempt() -> T:
            while True:
                try:
                    return read(await self._send(method, self.url + path, request))
                except RateLimited as error:
                    waits.append(error.seconds)
                    if len(waits) > _FREE_WAITS or sum(waits) > _FREE_WAIT_SECONDS:
                        raise

        backoff = self._limits.backoff_seconds
        return await AsyncRetrying(
            retry=retry_if_exception_type(RetryableError),
            stop=stop_after_attempt(self._limits.attempts),
            wait=wait_exponential(backoff, max=60) + wait_random(0, backoff),
            reraise=True,
        )(attempt)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _send(self, method: str, url: str, request: dict[str, Any]) -> Reply:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=self._limits.seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=not is_in_cluster(self.url),
        )
        async with self._slots:
            await self._wait_for_turn()
            try:
                # A redirect could lead to an address that the model chose.
                async with self._session.request(method, url, allow_redirects=False, **request) as response:
                    body = await _read_at_most(response, self._limits.reply_bytes)
            except TimeoutError:
                raise Busy(f"{self.name} did not answer within {self._limits.seconds:g} s") from None
            except (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError) as error:
                raise RetryableError(f"{self.name} cannot be reached ({type(error).__name__})") from None
            except aiohttp.ClientError as error:
                raise Busy(f"{self.name} broke off ({type(error).__name__})") from None
        reply = Reply(self.name, response.status, redact_secrets(body.decode(errors="replace")))
        if reply.status in (408, 429) or reply.status >= 500:
            pause = retry_after(response.headers.get("Retry-After", ""))
            if pause is not None:  # The pause is the account's, so every request keeps it.
                resume = time.monotonic() + max(pause, self._limits.backoff_seconds)
                self._paused_until = max(self._paused_until, resume)
                if reply.status == 429:
                    raise RateLimited(str(reply.refusal()), pause)
            raise Busy(str(reply.refusal()))
        return reply

    async def _wait_for_turn(self) -> None:
        while True:
            while (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            await self._rate.acquire()
            if self._paused_until <= time.monotonic():  # Otherwise a pause began while this request was queued.
                return


def read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{variable} holds a character that no key has. Copy it again.")
    return key


def bearer(variable: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if (key := read_key(variable)) else {}


async def probe[T](call: Awaitable[T], settings: str) -> T | None:
    """Make a first call, before any model loads. A service that is only busy passes, and gives None."""
    try:
        return await asyncio.wait_for(call, _PROBE_SECONDS)
    except (Busy, TimeoutError) as error:
        print(printable(f"warning: a busy service was not checked. {error}"), file=sys.stderr)
        return None
    except ServiceError as error:
        raise UserError(f"{str(error).rstrip('.')}. Check {settings}.") from None


def is_in_cluster(url: str) -> bool:
    """A private address or a bare host name, which a proxy for the outside could not reach."""
    host = urlsplit(url).hostname or ""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".internal"))


def retry_after(header: str) -> float | None:
    """Return the seconds that a Retry-After header asks for, as a number or as a date, or None if it is neither."""
    try:
        seconds = float(header) if header[:1].isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(seconds, 0.0), _LONGEST_PAUSE)


async def _read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    body = bytearray()
    while len(body) < limit and (chunk := await response.content.read(limit - len(body))):
        body += chunk
    return bytes(body)
