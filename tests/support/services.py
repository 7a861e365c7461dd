"""Stand-ins for the paid web services, on loopback. Replies have the shapes that each service documents."""

import asyncio
import json
import time
import zlib
from collections import defaultdict, deque
from threading import Thread

from aiohttp import web

from megarl.engines.ports import free_ports

KEYS = {
    "SERPER_KEY_ID": "planted-search-5f1c",
    "JINA_API_KEYS": "planted-reader-9a77",
    "JUDGE_API_KEY": "planted-judge-03be",
    "SUMMARY_API_KEY": "planted-summary-d2e4",
}
HITS = [{"title": f"Title {n}", "link": f"https://site.test/{n}", "snippet": f"Text {n}"} for n in range(12)]


def status(code, text="", **headers):
    async def fault(request):
        return web.Response(status=code, text=text, headers={k.replace("_", "-"): v for k, v in headers.items()})

    return fault


def completion(content, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return status(200, json.dumps({"choices": [choice]}))


def judged_case(body):
    return json.loads(body["messages"][0]["content"].split("<case>")[1].split("</case>")[0])


async def hang(request):
    await asyncio.sleep(30)


async def huge_page(request):
    response = web.StreamResponse()
    await response.prepare(request)
    for _ in range(50):
        await response.write(b"x" * 2**20)
    return response


class Services:
    """`faults[name]` answers a service's next requests, and `flaky[name]` picks a fault from a request's number."""

    def __init__(self):
        self.port = free_ports(1)[0]
        self.url = f"http://127.0.0.1:{self.port}"
        self.seen, self.faults, self.flaky = defaultdict(list), defaultdict(deque), {}
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        app = web.Application()
        app.router.add_route("*", "/{name:[a-z]+}{rest:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start())
        Thread(target=self._loop.run_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def settings(self):
        return {
            "tools.search_url": f"{self.url}/serper",
            "tools.reader_url": f"{self.url}/reader",
            "reward.judge_url": f"{self.url}/judge",
            "tools.backoff_seconds": 0.01,
            "reward.judge_backoff_seconds": 0.01,
        }

    async def _handle(self, request):
        name, body = request.match_info["name"], await request.json() if request.method == "POST" else None
        self.seen[name].append({"time": time.monotonic(), "body": body, "url": request.url, "path": request.raw_path})
        fault = self.faults[name].popleft() if self.faults[name] else None
        if fault := fault or (name in self.flaky and self.flaky[name](len(self.seen[name]))):
            return await fault(request)
        return getattr(self, f"_{name}")(request, body)

    def _serper(self, request, body):
        if request.headers.get("X-API-KEY") != KEYS["SERPER_KEY_ID"]:
            return web.json_response({"message": "Unauthorized.", "statusCode": 403}, status=403)
        return web.json_response({"searchParameters": body, "organic": [] if body["q"] == "nothing" else HITS})

    def _serpapi(self, request, body):
        if request.query["api_key"] != KEYS["SERPER_KEY_ID"]:
            return web.json_response({"error": f"Invalid API key {request.query['api_key']}"}, status=401)
        found = {"error": "No results."} if request.query["q"] == "nothing" else {"organic_results": HITS}
        return web.json_response({"search_metadata": {"status": "Success"}, **found})

    def _reader(self, request, body):
        if request.headers.get("Authorization") != f"Bearer {KEYS['JINA_API_KEYS']}":
            return web.json_response({"data": None, "code": 401, "name": "AuthenticationFailedError"}, status=401)
        if "dead" in request.path:
            return web.json_response({"data": None, "code": 422, "name": "AssertionFailureError"}, status=422)
        return web.Response(text=f"Page {request.match_info['rest']} <|end|> for {request.headers['Authorization']}")

    def _judge(self, request, body):
        """The first check asks about planets. Other verdicts vary, so that groups have advantages."""
        case = judged_case(body)
        if "planet" in case["question"]:
            is_correct = case["prediction"] in case["references"]
        else:
            is_correct = zlib.crc32(body["messages"][0]["content"].encode()) % 2
        return self._chat(request, "JUDGE_API_KEY", "correct" if is_correct else "incorrect")

    def _summary(self, request, body):
        return self._chat(request, "SUMMARY_API_KEY", 'Here:\n```json\n{"evidence": "E", "summary": "S"}\n```')

    def _chat(self, request, variable, content):
        if (given := request.headers.get("Authorization")) != f"Bearer {KEYS[variable]}":
            return web.json_response({"error": {"message": f"Incorrect API key provided: {given}"}}, status=401)
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": content}}]})
