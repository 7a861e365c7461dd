"""Loads the tools that `agent.tools` names, and runs the model's calls to them."""

import asyncio
import sys
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import MethodType

from megarl.config.schema import RESEARCH_TOOLS, Config
from megarl.core.errors import ServiceError, ToolError, UserError
from megarl.core.plugins import load_plugin
from megarl.core.redaction import redact_secrets
from megarl.envs.agent.research.tools import ResearchTools
from megarl.envs.agent.tool_calls import Schemas, ToolCall
from megarl.envs.agent.tools import Tool, episode_counts


class Toolbox:
    """The agent's tools, with the services and threads that they run on."""

    def __init__(self, config: Config) -> None:
        uses_research = any(name in RESEARCH_TOOLS for name in config.agent.tools)
        self._research = ResearchTools(config) if uses_research else None
        tools = _load_tools(config, self._research)
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise UserError("agent.tools: two tools have the same name. Rename one.")
        self.schemas: Schemas = [tool.schema for tool in tools]
        self._threads = ThreadPoolExecutor(config.agent.concurrency)

    async def call(self, call: ToolCall, arguments_key: str, counts: Counter[str]) -> str:
        """Run a call and return its result. Raise ToolError with a message for the model if it cannot succeed.

        `arguments_key` is what the model's format calls the arguments, and `counts` are the episode's.
        """
        if (tool := self._tools.get(call.name)) is None:
            raise ToolError(f"There is no such tool. The tools are: {', '.join(self._tools)}.")
        if not isinstance(call.arguments, dict):
            raise ToolError(f"`{arguments_key}` must be a JSON object.")
        arguments = tool.validate(call.arguments)
        counts["valid_calls"] += 1
        episode_counts.set(counts)
        try:
            async with asyncio.timeout(tool.timeout_seconds):
                return await tool.run(arguments, self._threads)
        except (ToolError, ServiceError):
            raise
        except TimeoutError:
            raise ToolError(f"{tool.name} ran out of time.") from None
        except Exception as error:
            print(redact_secrets(traceback.format_exc()), file=sys.stderr)
            # The model sees only the exception's type, because its message can contain an API key.
            raise ToolError(f"{tool.name} failed with {type(error).__name__}.") from None

    async def check(self) -> None:
        """Raise UserError if a service behind a built-in tool rejects a first request."""
        if self._research:
            await self._research.check()

    async def close(self) -> None:
        """Stop the threads, and close the services' connections."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._research:
            await self._research.close()


def tool_schemas(config: Config) -> Schemas:
    """Return the schemas of `agent.tools`, without opening the services or the corpus behind the built-in tools."""
    return [tool.schema for tool in _load_tools(config, research=None)]


def _load_tools(config: Config, research: ResearchTools | None) -> list[Tool]:
    """Return the tools of `agent.tools`. Without `research`, the built-in ones have schemas but cannot be run."""

    def load(name: str) -> Tool:
        if name not in RESEARCH_TOOLS:
            return Tool(load_plugin("agent.tools", name), config.agent.tool_seconds)
        # A built-in tool times out each request instead, since waiting on a rate limit is not the model's fault.
        return Tool(MethodType(getattr(ResearchTools, name), research or ResearchTools), timeout_seconds=None)

    return [load(name) for name in config.agent.tools]
