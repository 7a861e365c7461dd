"""The shapes of OpenAI's chat completions: a request, a reply whole or as a stream, and an error."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from megarl.core.records import Row

_MAX_STOP_STRINGS = 16


class ApiError(Exception):
    """A request that is answered with an error."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class ChatRequest(BaseModel):
    """The fields of a request that have an effect or are refused. Any other is ignored."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str = "policy"
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    stop: str | list[str] | None = None
    n: int | None = Field(None, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(None, gt=0, le=1)
    seed: int | None = None
    response_format: dict[str, Any] | None = None
    logprobs: bool | None = None
    functions: list[Any] | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools or []


@dataclass(frozen=True)
class Choice:
    """One sampled reply."""

    row: Row
    message: dict[str, Any]

    @property
    def finish_reason(self) -> str:
        return "length" if self.row.truncated else "tool_calls" if "tool_calls" in self.message else "stop"


def read_request(body: bytes) -> ChatRequest:
    """Parse a request, and refuse what cannot be honoured."""
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"])) or None
        raise ApiError(f"{param or 'The body'}: {first['msg']}.", "invalid_value", param) from None
    unconstrained = "The policy samples without constraints, so"
    refusals = {
        "tool_choice": request.tool_choice not in (None, "auto", "none")
        and f"{unconstrained} tool_choice must be auto or none. Ask for the call in the prompt.",
        "response_format": (request.response_format or {}).get("type", "text") != "text"
        and f"{unconstrained} response_format must be text. Ask for the format in the prompt.",
        "logprobs": request.logprobs and "Log-probs are not returned. Leave logprobs out.",
        "functions": request.functions and "The older `functions` field is not read. Send them as `tools`.",
        "tools": not all(map(_is_function, request.tools or ()))
        and "Each tool must have the type `function`, and a `function` with a `name`.",
        "stop": len(request.stop_strings) > _MAX_STOP_STRINGS and f"stop takes at most {_MAX_STOP_STRINGS} strings.",
    }
    for param, message in refusals.items():
        if message:
            raise ApiError(str(message), "unsupported_parameter", param)
    return request


def joined_parts(message: dict[str, Any]) -> Any:
    """Return a message's content. Parts that are all text become lines of one text."""
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "\n".join(str(part["text"]) for part in content)
    return content


def completion(request: ChatRequest, choices: list[Choice]) -> dict[str, Any]:
    """Return the body of a reply that is not streamed."""
    listed = [
        {"index": index, "message": choice.message, "logprobs": None, "finish_reason": choice.finish_reason}
        for index, choice in enumerate(choices)
    ]
    return _header(request, "chat.completion") | {"choices": listed, "usage": _usage(choices)}


def event_stream(request: ChatRequest, choices: list[Choice]) -> str:
    """Return the body of a streamed reply, as server-sent events."""
    header, chunks = _header(request, "chat.completion.chunk"), []
    for index, choice in enumerate(choices):
        for delta in (*_deltas(choice.message), {}):
            part = {"index": index, "delta": delta, "finish_reason": None if delta else choice.finish_reason}
            chunks.append(header | {"choices": [part]})
    if (request.stream_options or {}).get("include_usage"):
        chunks.append(header | {"choices": [], "usage": _usage(choices)})
    return "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))


def _deltas(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield {"role": "assistant"}
    yield from ({key: message[key]} for key in ("reasoning_content", "content") if message.get(key) is not None)
    yield from ({"tool_calls": [{"index": index} | call]} for index, call in enumerate(message.get("tool_calls", ())))


def _header(request: ChatRequest, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": request.model}


def _usage(choices: list[Choice]) -> dict[str, int]:
    prompt, output = len(choices[0].row.prompt_ids), sum(len(choice.row.output_ids) for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def _is_function(tool: dict[str, Any]) -> bool:
    return isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str)
