"""Serper or SerpAPI for searching, and Jina's reader for pages. No other address is ever contacted."""

import contextlib
import re
from functools import partial
from urllib.parse import quote, urlsplit

from megarl.config.schema import Config, ToolsConfig
from megarl.core.errors import ToolError, UserError
from megarl.core.web.client import Limits, Reply, RetryableError, Service, bearer, probe, read_key
from megarl.data.passages import Passage
from megarl.envs.agent.research.reply_cache import ReplyCache

_SEARCH_URLS = {"serper": "https://google.serper.dev/search", "serpapi": "https://serpapi.com/search"}
_SEARCH_KEY, _READER_KEY = "SERPER_KEY_ID", "JINA_API_KEYS"
_ADDRESS = re.compile(r"(https?://)?[\w-]+(\.[\w-]+)+(:\d+)?([/?#].*)?", re.IGNORECASE)
# The reader's answers about a page, not about us: malformed, gone, too large, not loadable, blocked.
_DEAD_PAGE = (400, 404, 409, 410, 413, 414, 415, 422, 451)
_RESTING_PAGE = "Consecutive error"  # In the 403 for an address that has failed too often in the last hour.
# With status 200, the reader passes on a site's own error page or robot check under one of these warnings.
_ERROR_WARNINGS = ("Target URL returned error", "This page maybe requiring CAPTCHA")
_UNFINISHED_WARNING = "This page maybe not yet fully loaded"
_JINA_HOST = "r.jina.ai"
_JINA_PER_MINUTE_WITH_KEY, _JINA_PER_MINUTE_WITHOUT_KEY = 500, 20


def web_limits(config: Config, seconds: float, per_second: float) -> Limits:
    """Return one server's limits. All servers share `per_second`."""
    tools = config.tools
    rate = per_second / config.rollout.server_count
    return Limits(seconds, tools.attempts, tools.backoff_seconds, rate, int(tools.max_reply_mb * 2**20))


def reader_per_second(tools: ToolsConfig) -> float:
    """Return `tools.reader_per_second`. Its `auto` is `tools.per_second`, within what Jina's own service allows."""
    if tools.reader_per_second != "auto":
        return tools.reader_per_second
    if not f".{urlsplit(tools.reader_url).hostname}".endswith(f".{_JINA_HOST}"):
        return tools.per_second
    per_minute = _JINA_PER_MINUTE_WITH_KEY if read_key(_READER_KEY) else _JINA_PER_MINUTE_WITHOUT_KEY
    return min(tools.per_second, per_minute / 60)


def check_search_key(config: Config) -> None:
    if "search" in config.agent.tools and not config.tools.corpus and not read_key(_SEARCH_KEY):
        raise UserError(f"The search tool needs {config.tools.provider}'s key in {_SEARCH_KEY}. Or set tools.corpus.")


class WebLibrary:
    def __init__(self, config: Config, cache: ReplyCache) -> None:
        check_search_key(config)
        self._config, self._used, self._cache = config.tools, config.agent.tools, cache
        tools, self._key = config.tools, read_key(_SEARCH_KEY)
        self._searcher = Service(
            "The search service",
            tools.search_url or _SEARCH_URLS[tools.provider],
            web_limits(config, tools.search_seconds, tools.per_second),
            {"X-API-KEY": self._key} if tools.provider == "serper" else {},
        )
        limits = web_limits(config, tools.reader_seconds, reader_per_second(tools))
        self._reader = Service("The reader service", f"{tools.reader_url.rstrip('/')}/", limits, bearer(_READER_KEY))

    async def find(self, query: str) -> list[Passage]:
        hits = await self._cache.get([self._searcher.url, self._config.top_k, query], partial(self._search, query))
        return [Passage(*hit) for hit in hits]

    async def read(self, url: str) -> str:
        if not _ADDRESS.fullmatch(url):
            raise ToolError(f"{url} is not a web address.")
        request = [self._reader.url, self._config.max_page_chars, url]
        page: str = await self._cache.get(request, partial(self._fetch, url), _is_whole_page)
        return page

    async def check(self) -> None:
        """Not through the cache, which would hide a rejected key."""
        if "search" in self._used:
            with contextlib.suppress(ToolError):
                await probe(self._search("encyclopedia"), f"{_SEARCH_KEY}, tools.provider and the account's credit")
        if "visit" in self._used:
            with contextlib.suppress(ToolError):
                await probe(
                    self._fetch("https://example.com"), f"{_READER_KEY}, tools.reader_url and the account's credit"
                )

    async def close(self) -> None:
        await self._searcher.close()
        await self._reader.close()

    async def _search(self, query: str) -> list[list[str]]:
        top_k = self._config.top_k
        if self._config.provider == "serper":
            body = {"q": query} | ({"num": top_k} if top_k > 10 else {})
            hits = await self._searcher.call(partial(_read_hits, "organic"), "POST", json=body)
        else:
            parameters = {"q": query, "engine": "google", "api_key": self._key, "num": top_k}
            hits = await self._searcher.call(partial(_read_hits, "organic_results"), "GET", params=parameters)
        return hits[:top_k]

    async def _fetch(self, url: str) -> str:
        def read(reply: Reply) -> str:
            if _is_dead_page(reply):
                raise ToolError(f"{url} cannot be read.")
            if reply.status != 200:
                raise reply.refusal()
            if not reply.text.strip():
                raise RetryableError(f"{reply.service} sent a blank reply")
            return reply.text[: self._config.max_page_chars]

        return await self._reader.call(read, "GET", quote(url, safe="%/:?=&+@,;~()!*'"))


def _is_dead_page(reply: Reply) -> bool:
    if reply.status == 200:
        return _has_warning(reply.text, *_ERROR_WARNINGS)
    return reply.status in _DEAD_PAGE or (reply.status == 403 and _RESTING_PAGE in reply.text)


def _is_whole_page(page: str) -> bool:
    return not _has_warning(page, *_ERROR_WARNINGS, _UNFINISHED_WARNING)


def _has_warning(page: str, *warnings: str) -> bool:
    """Look only above the page's own text, which may quote a warning."""
    header = page.partition("\nMarkdown Content:")[0]
    return any(f"\nWarning: {warning}" in f"\n{header}" for warning in warnings)


def _read_hits(field: str, reply: Reply) -> list[list[str]]:
    # Serper also answers 400 when the account has run out.
    if reply.status in (400, 413, 414) and not re.search("credit|quota|key", reply.text, re.IGNORECASE):
        raise ToolError("The search service refuses this query.")
    body = reply.json()
    # SerpAPI has an `error` also for a search that succeeded and found nothing.
    metadata, hits = body.get("search_metadata"), body.get(field, [])
    has_succeeded = metadata.get("status") == "Success" if isinstance(metadata, dict) else "searchParameters" in body
    if not (field in body or has_succeeded) or not isinstance(hits, list):
        raise RetryableError(f"{reply.service} sent no `{field}`")
    return [[str(hit.get(key) or "") for key in ("title", "link", "snippet")] for hit in hits if isinstance(hit, dict)]
