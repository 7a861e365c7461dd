"""The web backend: Serper or SerpAPI for searching, and Jina's reader for pages.

Only these services are contacted. A URL that the model chose is passed to the reader, and never fetched directly.
"""

import contextlib
import re
from functools import partial
from urllib.parse import quote, urlsplit

from megarl.config.schema import Config, ToolsConfig
from megarl.core.errors import ToolError, UserError
from megarl.core.web.client import Reply, RequestLimits, RetryableError, Service, bearer, probe, read_key
from megarl.data.passages import Passage
from megarl.envs.agent.research.reply_cache import ReplyCache

_SEARCH_URLS = {"serper": "https://google.serper.dev/search", "serpapi": "https://serpapi.com/search"}
_SEARCH_KEY, _READER_KEY = "SERPER_KEY_ID", "JINA_API_KEYS"
_URL = re.compile(r"(https?://)?[\w-]+(\.[\w-]+)+(:\d+)?([/?#].*)?", re.IGNORECASE)
# Statuses with which the reader reports a bad page rather than a bad account: malformed, gone, too large or blocked.
_DEAD_PAGE_STATUSES = (400, 404, 409, 410, 413, 414, 415, 422, 451)
_REPEATED_FAILURE = "Consecutive error"  # In the 403 for a URL that has failed too often in the last hour.
# With status 200, the reader passes on a site's own error page or robot check under one of these warnings.
_ERROR_WARNINGS = ("Target URL returned error", "This page maybe requiring CAPTCHA")
_UNFINISHED_WARNING = "This page maybe not yet fully loaded"
_JINA_HOST = "r.jina.ai"
_JINA_PER_MINUTE_WITH_KEY, _JINA_PER_MINUTE_WITHOUT_KEY = 500, 20


def web_limits(config: Config, seconds: float, per_second: float) -> RequestLimits:
    """Return the request limits of one rollout server, which gets an equal share of the `per_second` rate."""
    tools = config.tools
    rate = per_second / config.rollout.server_count
    return RequestLimits(seconds, tools.attempts, tools.backoff_seconds, rate, int(tools.max_reply_mb * 2**20))


def reader_per_second(tools: ToolsConfig) -> float:
    """Return `tools.reader_per_second`. `auto` means `tools.per_second`, capped by Jina's own rate limit."""
    if tools.reader_per_second != "auto":
        return tools.reader_per_second
    if not f".{urlsplit(tools.reader_url).hostname}".endswith(f".{_JINA_HOST}"):
        return tools.per_second
    per_minute = _JINA_PER_MINUTE_WITH_KEY if read_key(_READER_KEY) else _JINA_PER_MINUTE_WITHOUT_KEY
    return min(tools.per_second, per_minute / 60)


def check_search_key(config: Config) -> None:
    """Raise UserError if the agent searches the web and the service's API key is not set."""
    if "search" in config.agent.tools and not config.tools.corpus and not read_key(_SEARCH_KEY):
        raise UserError(f"The search tool needs {config.tools.provider}'s key in {_SEARCH_KEY}. Or set tools.corpus.")


class WebSearch:
    """Searches and reads through paid web services, and caches their replies on disk."""

    def __init__(self, config: Config, cache: ReplyCache) -> None:
        check_search_key(config)
        self._config, self._tool_names, self._cache = config.tools, config.agent.tools, cache
        tools, self._key = config.tools, read_key(_SEARCH_KEY)
        self._searcher = Service(
            "The search service",
            tools.search_url or _SEARCH_URLS[tools.provider],
            web_limits(config, tools.search_seconds, tools.per_second),
            {"X-API-KEY": self._key} if tools.provider == "serper" else {},
        )
        limits = web_limits(config, tools.reader_seconds, reader_per_second(tools))
        self._reader = Service("The reader service", f"{tools.reader_url.rstrip('/')}/", limits, bearer(_READER_KEY))

    async def search(self, query: str) -> list[Passage]:
        request = [self._searcher.url, self._config.top_k, query]
        hits = await self._cache.get(request, partial(self._request_search, query))
        return [Passage(*hit) for hit in hits]

    async def read(self, url: str) -> str:
        if not _URL.fullmatch(url):
            raise ToolError(f"{url} is not a web address.")
        request = [self._reader.url, self._config.max_page_chars, url]
        page: str = await self._cache.get(request, partial(self._request_page, url), _is_whole_page)
        return page

    async def check(self) -> None:
        """Send each service a first request. It bypasses the cache, which would hide a rejected key."""
        if "search" in self._tool_names:
            with contextlib.suppress(ToolError):
                await probe(
                    self._request_search("encyclopedia"), f"{_SEARCH_KEY}, tools.provider and the account's credit"
                )
        if "visit" in self._tool_names:
            with contextlib.suppress(ToolError):
                await probe(
                    self._request_page("https://example.com"),
                    f"{_READER_KEY}, tools.reader_url and the account's credit",
                )

    async def close(self) -> None:
        await self._searcher.close()
        await self._reader.close()

    async def _request_search(self, query: str) -> list[list[str]]:
        top_k = self._config.top_k
        if self._config.provider == "serper":
            body = {"q": query} | ({"num": top_k} if top_k > 10 else {})
            hits = await self._searcher.call(partial(_read_hits, "organic"), "POST", json=body)
        else:
            parameters = {"q": query, "engine": "google", "api_key": self._key, "num": top_k}
            hits = await self._searcher.call(partial(_read_hits, "organic_results"), "GET", params=parameters)
        return hits[:top_k]

    async def _request_page(self, url: str) -> str:
        def read(reply: Reply) -> str:
            if _is_dead_page(reply):
                raise ToolError(f"{url} cannot be read.")
            if reply.status != 200:
                raise reply.as_error()
            if not reply.text.strip():
                raise RetryableError(f"{reply.service} sent a blank reply")
            return reply.text[: self._config.max_page_chars]

        return await self._reader.call(read, "GET", quote(url, safe="%/:?=&+@,;~()!*'"))


def _is_dead_page(reply: Reply) -> bool:
    if reply.status == 200:
        return _has_warning(reply.text, *_ERROR_WARNINGS)
    return reply.status in _DEAD_PAGE_STATUSES or (reply.status == 403 and _REPEATED_FAILURE in reply.text)


def _is_whole_page(page: str) -> bool:
    return not _has_warning(page, *_ERROR_WARNINGS, _UNFINISHED_WARNING)


def _has_warning(page: str, *warnings: str) -> bool:
    """Return whether the reader's header has one of the warnings. The page's own text may only be quoting one."""
    header = page.partition("\nMarkdown Content:")[0]
    return any(f"\nWarning: {warning}" in f"\n{header}" for warning in warnings)


def _read_hits(field: str, reply: Reply) -> list[list[str]]:
    """Return the title, URL and snippet of each hit in the reply's `field`."""
    # Serper also answers 400 when the account has no credit left.
    if reply.status in (400, 413, 414) and not re.search("credit|quota|key", reply.text, re.IGNORECASE):
        raise ToolError("The search service refuses this query.")
    body = reply.json()
    # SerpAPI has an `error` also for a search that succeeded and found nothing.
    metadata, hits = body.get("search_metadata"), body.get(field, [])
    has_succeeded = metadata.get("status") == "Success" if isinstance(metadata, dict) else "searchParameters" in body
    if not (field in body or has_succeeded) or not isinstance(hits, list):
        raise RetryableError(f"{reply.service} sent no `{field}`")
    return [[str(hit.get(key) or "") for key in ("title", "link", "snippet")] for hit in hits if isinstance(hit, dict)]
