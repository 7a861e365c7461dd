"""An HTTP client for outside services, with connection pooling, timeouts, rate limits and retries.

Its errors never include a URL or a library's own message, since either can contain an API key.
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

_MAX_RETRY_AFTER_SECONDS = 300.0
# A 429 with a Retry-After header does not use up an attempt, until a call has waited this often or this long in all.
_FREE_WAITS, _FREE_WAIT_SECONDS = 20, 600.0
_PROBE_SECONDS = 300.0
_MAX_CONNECTIONS = 512


class RetryableError(ServiceError):
    """A request failed in a way that a retry may fix."""


class Busy(RetryableError):
    """The service is reachable, but it is overloaded or slow."""


class RateLimited(Busy):
    """The service answered 429, with a Retry-After of `seconds`."""

    def __init__(self, message: str, seconds: float = 0.0) -> None:
        super().__init__(message)
        self.seconds = seconds


@dataclass(frozen=True)
class RequestLimits:
    """The limits of one process's requests to one service."""

    timeout_seconds: float  # For one request.
    attempts: int
    backoff_seconds: float  # The first pause before a retry. It doubles each time.
    per_second: float
    reply_bytes: int = 2**20  # A longer reply is truncated.


@dataclass(frozen=True)
class Reply:
    """An HTTP response, with secrets redacted from its text."""

    service: str
    status: int
    text: str

    def as_error(self) -> ServiceError:
        """Return an error that quotes the status and the start of the text."""
        return ServiceError(f"{self.service} answered {self.status}: {' '.join(self.text.split())[:200]}")

    def json(self) -> dict[str, Any]:
        """Return the JSON object of a successful reply. Any other body raises RetryableError."""
        if self.status != 200:
            raise self.as_error()
        try:
            if isinstance(value := json.loads(self.text), dict):
                return value
        except (ValueError, RecursionError):
            pass
        raise RetryableError(f"{self.service} sent something other than a JSON object")


class Service:
    """The client of one service. `name` is what error messages call it, such as "The judge"."""

    def __init__(self, name: str, url: str, limits: RequestLimits, headers: dict[str, str]) -> None:
        self.name, self.url, self._limits, self._headers = name, url, limits, headers
        burst = max(limits.per_second, 1)
        self._rate = AsyncLimiter(burst, burst / limits.per_second)
        # aiohttp's own limit would count the wait for a connection against the request's timeout.
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._paused_until = 0.0
        self._session: aiohttp.ClientSession | None = None

    async def call[T](self, read: Callable[[Reply], T], method: str, path: str = "", **request: Any) -> T:
        """Send a request with retries, and return what `read` makes of the reply. `request` is passed to aiohttp.

        Timeouts, connection errors and the statuses 408, 429 and 5xx are retried. `read` gets every other reply, and
        can raise RetryableError to ask for a retry too.
        """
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
        """Close the connections."""
        if self._session:
            await self._session.close()

    async def _send(self, method: str, url: str, request: dict[str, Any]) -> Reply:
        """Send one request, and raise RetryableError if it fails in a way that is always retried."""
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=self._limits.timeout_seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=not is_in_cluster(self.url),
        )
        async with self._connections:
            await self._wait_for_rate_limit()
            try:
                # A redirect could lead to a URL that the model chose.
                async with self._session.request(method, url, allow_redirects=False, **request) as response:
                    body = await _read_at_most(response, self._limits.reply_bytes)
            except TimeoutError:
                raise Busy(f"{self.name} did not answer within {self._limits.timeout_seconds:g} s") from None
            except (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError) as error:
                raise RetryableError(f"{self.name} cannot be reached ({type(error).__name__})") from None
            except aiohttp.ClientError as error:
                raise Busy(f"{self.name} dropped the connection ({type(error).__name__})") from None
        reply = Reply(self.name, response.status, redact_secrets(body.decode(errors="replace")))
        if reply.status in (408, 429) or reply.status >= 500:
            pause = retry_after(response.headers.get("Retry-After", ""))
            if pause is not None:  # The limit applies to the whole account, so all requests pause.
                resume = time.monotonic() + max(pause, self._limits.backoff_seconds)
                self._paused_until = max(self._paused_until, resume)
                if reply.status == 429:
                    raise RateLimited(str(reply.as_error()), pause)
            raise Busy(str(reply.as_error()))
        return reply

    async def _wait_for_rate_limit(self) -> None:
        while True:
            while (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            await self._rate.acquire()
            if self._paused_until <= time.monotonic():  # Otherwise a pause began while this request was queued.
                return


def read_key(variable: str) -> str:
    """Return the API key in an environment variable, or an empty string if it is not set."""
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{variable} contains a character that is not printable ASCII. Copy the key again.")
    return key


def bearer(variable: str) -> dict[str, str]:
    """Return the Authorization header for the key in an environment variable, or no header if it is not set."""
    return {"Authorization": f"Bearer {key}"} if (key := read_key(variable)) else {}


async def probe[T](call: Awaitable[T], settings: str) -> T | None:
    """Await a start-up check of a service, and turn its failure into a UserError that names `settings`.

    A service that is only busy passes with a warning, and the result is then None.
    """
    try:
        return await asyncio.wait_for(call, _PROBE_SECONDS)
    except (Busy, TimeoutError) as error:
        print(printable(f"warning: a busy service was not checked. {error}"), file=sys.stderr)
        return None
    except ServiceError as error:
        raise UserError(f"{str(error).rstrip('.')}. Check {settings}.") from None


def is_in_cluster(url: str) -> bool:
    """Return whether the host is a private IP address or a local name, which an outbound proxy could not reach."""
    host = urlsplit(url).hostname or ""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".internal"))


def retry_after(header: str) -> float | None:
    """Return the seconds that a Retry-After header asks for, as a number or as a date, or None if it is neither.

    urllib3's parser is not used, because it rejects fractions of a second.
    """
    try:
        seconds = float(header) if header[:1].isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(seconds, 0.0), _MAX_RETRY_AFTER_SECONDS)


async def _read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    body = bytearray()
    while len(body) < limit and (chunk := await response.content.read(limit - len(body))):
        body += chunk
    return bytes(body)
