"""The HTTP server of the endpoint. It listens on loopback, and gives each client a URL and a key of its own."""

import secrets
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler

from megarl.core.system.network import LOOPBACK
from megarl.envs.endpoint.protocol import ApiError, ChatRequest, Choice, completion, event_stream, read_request

type Complete = Callable[[ChatRequest], Awaitable[list[Choice]]]

_MAX_REQUEST_BYTES = 64 << 20
_BACKLOG = 4096  # Every episode of a step may connect at once.


@dataclass(frozen=True)
class Access:
    """What a client needs to call the policy."""

    base_url: str
    api_key: str = field(repr=False)


class Endpoint:
    """Serves `/v1/chat/completions` and `/v1/models`. Call `start` first."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._clients: dict[str, tuple[str | None, Complete]] = {}  # The key and the handler, by the URL's prefix.
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES, middlewares=[_openai_errors])
        for prefix in ("", "/{client}"):
            app.router.add_post(f"{prefix}/v1/chat/completions", self._complete)
            app.router.add_get(f"{prefix}/v1/models", self._models)
        # A call whose client has given up is cancelled, since nothing that the agent does can depend on its reply.
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)

    async def start(self, port: int = 0) -> None:
        """Listen on this port, or with 0 on a free one."""
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, port, backlog=_BACKLOG).start()
        self._url = f"http://{LOOPBACK}:{self._runner.addresses[0][1]}"

    async def stop(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def admitting(self, complete: Complete) -> Iterator[Access]:
        """Yield a new URL and key, whose calls `complete` answers until the block ends."""
        name, key = secrets.token_hex(8), f"sk-{secrets.token_hex(24)}"
        self._clients[name] = key, complete
        try:
            yield Access(f"{self._url}/{name}/v1", key)
        finally:
            del self._clients[name]

    def admit_all(self, complete: Complete, key: str | None) -> str:
        """Return the plain URL, whose calls `complete` answers from now on. With None, any key will do."""
        self._clients[""] = key, complete
        return f"{self._url}/v1"

    async def _complete(self, request: web.Request) -> web.Response:
        body = await request.read()
        complete, chat = self._authorized(request), read_request(body)
        choices = await complete(chat)
        if chat.stream:
            return web.Response(text=event_stream(chat, choices), content_type="text/event-stream")
        return web.json_response(completion(chat, choices))

    async def _models(self, request: web.Request) -> web.Response:
        self._authorized(request)
        model = {"id": self._model_name, "object": "model", "created": 0, "owned_by": "megarl"}
        return web.json_response({"object": "list", "data": [model]})

    def _authorized(self, request: web.Request) -> Complete:
        if client := self._clients.get(request.match_info.get("client", "")):
            given = request.headers.get("Authorization", "").partition(" ")[2]
            if client[0] is None or secrets.compare_digest(given.encode(errors="replace"), client[0].encode()):
                return client[1]
        raise ApiError("The API key is not this URL's, or its episode has ended.", "invalid_api_key", status=401)


@web.middleware
async def _openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        failure = error
    except web.HTTPException as error:
        hint = " Only /v1/chat/completions and /v1/models are served." if error.status in (404, 405) else ""
        failure = ApiError(f"{error.reason}.{hint}", status=error.status)
    except Exception as error:
        traceback.print_exc()
        failure = ApiError(f"{type(error).__name__}: {error}", status=500)
    # OpenAI's clients would otherwise repeat a call that failed with 500, to no avail.
    return web.json_response(failure.body(), status=failure.status, headers={"x-should-retry": "false"})
