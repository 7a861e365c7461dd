"""Wraps a typed Python function as a tool, with a JSON schema and validation of the model's arguments."""

import asyncio
import inspect
import json
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar
from functools import partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from megarl.core.errors import ToolError, UserError

# The counts of the episode that called the tool. A tool adds to them to log a metric.
episode_counts: ContextVar[Counter[str]] = ContextVar("episode_counts")


class _WithoutTitles(GenerateJsonSchema):
    """Leaves out pydantic's field titles, which only repeat the names and cost prompt tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """A function that the model can call.

    In its schema, the docstring describes the tool, and the text in `Annotated[str, "text"]` describes a parameter.
    """

    def __init__(self, function: Callable[..., Any], timeout_seconds: float | None = None) -> None:
        self.name, self.timeout_seconds, self._function = function.__name__, timeout_seconds, function
        try:
            hints = get_type_hints(function, include_extras=True)
            fields = {name: _field(p, hints[name]) for name, p in inspect.signature(function).parameters.items()}
            self._arguments = pydantic.create_model(self.name, __config__={"extra": "forbid"}, **fields)
            parameters = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        except (KeyError, NameError, TypeError, pydantic.PydanticUserError) as error:
            raise UserError(
                f"agent.tools: each parameter of {self.name} needs a name and a type that JSON can hold: {error}"
            ) from error
        del parameters["title"], parameters["additionalProperties"]
        described = {"name": self.name, "description": inspect.getdoc(function) or "", "parameters": parameters}
        self.schema = {"type": "function", "function": described}

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments converted to their parameters' types, or raise ToolError naming each wrong one."""
        try:
            return dict(self._arguments.model_validate(arguments))
        except pydantic.ValidationError as error:
            mistakes = {str(entry["loc"][0]): entry["msg"] for entry in reversed(error.errors()) if entry["loc"]}
            raise ToolError(" ".join(f"{name}: {text}." for name, text in sorted(mistakes.items()))) from None

    async def run(self, arguments: dict[str, Any], threads: Executor) -> str:
        """Call the function, on a thread unless it is async. A result that is not text is returned as JSON."""
        if inspect.iscoroutinefunction(self._function):
            result = await self._function(**arguments)
        else:
            result = await asyncio.get_running_loop().run_in_executor(threads, partial(self._function, **arguments))
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def _field(parameter: inspect.Parameter, hint: Any) -> Any:
    """Return a parameter as the (type, default) pair that `pydantic.create_model` takes."""
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"{parameter} cannot be given by name")
    notes = [note for note in get_args(hint)[1:] if isinstance(note, str)] if get_origin(hint) is Annotated else []
    default = ... if parameter.default is parameter.empty else parameter.default
    return hint, pydantic.Field(default, description=notes[0]) if notes else default
