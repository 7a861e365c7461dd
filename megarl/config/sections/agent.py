"""The `agent` and `tools` sections of a config."""

from dataclasses import dataclass
from typing import Any, Literal

from megarl.config.sections.setting import Auto, setting

RESEARCH_TOOLS = ("search", "visit")


@dataclass
class AgentConfig:
    """These settings apply to [the built-in agent](agents.md), to dialogues, and to [your own agent](endpoint.md)."""

    tools: list[str] = setting(
        list(RESEARCH_TOOLS),
        "Offer the agent these tools: the built-in `search` and `visit`, or your own functions as `file.py:function`.",
    )
    examples: list[dict[str, Any]] | None = setting(
        None,
        "Insert these few-shot messages, each with a `role` and a `content`, between the agent's system prompt and "
        "its question. `null` inserts none.",
    )
    tool_format: Literal["auto", "hermes", "llama_json", "qwen_xml", "glm"] = setting(
        "auto", "Parse the model's tool calls in this format. `auto` detects the format from the chat template."
    )
    max_turns: int = setting(
        8, "End an episode after this many turns of the policy. A tool call in the last turn is not run.", at_least=1
    )
    max_observation_chars: int = setting(
        12000, "Truncate a tool's result, or any other observation, to this many characters.", at_least=1
    )
    max_context_tokens: int | None = setting(
        None,
        "End and score an episode when its conversation reaches this many tokens. `null` uses the model's context "
        "length.",
        at_least=2,
    )
    concurrency: int = setting(256, "Run at most this many multi-turn episodes at once for each engine.", at_least=1)
    tool_seconds: float = setting(
        120.0,
        "Time out a call to one of your own tools after this many seconds. The model gets an error message as the "
        "result.",
        above=0,
    )
    parallel_calls: int = setting(
        1,
        "Run up to this many tool calls of one turn of the built-in agent at once. With 1, a turn ends at its first "
        "call.",
        at_least=1,
    )
    function: str | None = setting(
        None,
        "Run this function, as `file.py:name`, for each episode of `rollout.environment=external`. With `null`, set "
        "`agent.command`.",
    )
    command: list[str] | None = setting(
        None,
        "Run this program and its arguments for each episode of `rollout.environment=external`. With `null`, set "
        "`agent.function`.",
    )
    max_calls: int = setting(64, "Let your own agent call the model this many times in an episode.", at_least=1)
    idle_seconds: float = setting(
        300.0, "End your own agent once it has run for this many seconds without waiting for the model.", above=0
    )
    crash_reward: float | None = setting(
        None,
        "Give this reward to an episode in which your own agent crashes or hangs after calling the model. With `null`, "
        "the episode fails and is not trained on.",
    )


@dataclass
class ToolsConfig:
    """These settings apply to the built-in tools `search` and `visit`. See [Services](services.md)."""

    corpus: str | list[str] | None = setting(
        None,
        "Search these passage files, or this saved index folder, instead of the web. `null` uses the web services.",
    )
    top_k: int = setting(10, "Return this many search results for each query.", at_least=1)
    snippet_chars: int = setting(
        300, "Show this many characters of each search result from `tools.corpus`.", at_least=1
    )
    max_page_chars: int = setting(
        90000, "Truncate a visited page to this many characters, before any summary is made.", at_least=1
    )
    provider: Literal["serper", "serpapi"] = setting(
        "serper", "Search the web through this service. The variable `SEARCH_PROVIDER` also sets it."
    )
    search_url: str | None = setting(
        None, "Send search requests to this URL. `null` uses the usual URL of `tools.provider`."
    )
    reader_url: str = setting("https://r.jina.ai", "Fetch web pages as text through the reader service at this URL.")
    summary_url: str | None = setting(
        None,
        "Have the model at this chat-completions URL summarize each visited page. The variable `SUMMARY_URL` also "
        "sets it. With `null`, pages are not summarized.",
    )
    summary_model: str | None = setting(
        None,
        "Name this model in requests to the summarizer. The variable `SUMMARY_MODEL` also sets it. `null` sends the "
        "name `default`.",
    )
    summary_options: dict[str, Any] = setting(
        {},
        "Add these fields to the body of each request to the summarizer. A field that is set to `null` is removed "
        "from it.",
    )
    search_seconds: float = setting(30.0, "Time out a search request after this many seconds.", above=0)
    reader_seconds: float = setting(
        60.0, "Time out a request for a page or a summary after this many seconds.", above=0
    )
    attempts: int = setting(
        3,
        "Send a request for a search, a page or a summary up to this many times. If the service stays down, the "
        "episode fails.",
        at_least=1,
    )
    backoff_seconds: float = setting(
        0.5,
        "Wait this many seconds before the first retry of a tool's request. The wait doubles with each retry.",
        at_least=0,
    )
    per_second: float = setting(
        50.0,
        "Send at most this many requests per second from the whole run to the search service, and as many to the "
        "summarizer.",
        above=0,
    )
    reader_per_second: float | Auto = setting(
        "auto",
        "Send the reader service at most this many requests per second from the whole run. `auto` is "
        "`tools.per_second`, limited at Jina to 500 per minute with an API key and 20 without.",
        above=0,
    )
    max_reply_mb: float = setting(2.0, "Read at most this many MiB of a reply from a tool's web service.", above=0)
    cache: str | None = setting(
        None,
        "Cache the web services' replies in this folder, so that no request is paid for twice. `null` uses "
        "`tool-cache` inside `run.dir`.",
    )
