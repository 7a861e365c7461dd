"""What planning and the start-up checks need to know about an environment, without constructing it.

The trainer's memory planner reads specs on machines that have no data or web libraries. A spec's module therefore
imports the rest of its environment only inside the methods that need it.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from megarl.config.schema import Config
from megarl.core.records import Messages, Problem

if TYPE_CHECKING:
    from megarl.envs.history import ChatFormat


class PromptBuilder(Protocol):
    """Builds the first prompt of an environment that does not use the data's prompt as it is."""

    @property
    def chat_format(self) -> "ChatFormat":
        """The chat template that turns the messages into token ids."""

    def opening(self, problem: Problem) -> Messages:
        """Return the messages of an episode's first prompt."""


class EnvironmentSpec:
    """The limits and checks of an environment under one config. The defaults assume the worst of a plug-in."""

    class_path: ClassVar[str]  # Of a built-in environment, as `package.module:name`.
    always_uses_chat_template = False  # Whether even a plain-text prompt goes through the chat template.
    shows_first_prompt = True  # Whether megarl makes the first prompt, and so can show it before the run.

    def __init__(self, config: Config) -> None:
        self.config = config

    def max_turns(self) -> int | None:
        """Return the most responses in one episode, or None if only the context length limits them."""
        return None

    def max_row_tokens(self, context: int) -> int:
        """Return the most tokens in one row, prompt and response together, for a model with this context length."""
        return self.config.agent.max_context_tokens or context

    def max_concurrent_episodes(self) -> int | None:
        """Return the most episodes that run on one server at a time, or None if the environment sets no limit."""
        return None

    def check_setup(self) -> None:
        """Raise UserError for a missing key or a broken file. The launcher calls this before it starts Ray."""

    def prompt_warnings(self, tokenizer: Any) -> list[str]:
        """Return warnings about prompt settings that do not suit this environment."""
        return []

    def prompt_builder(self, tokenizer: Any) -> PromptBuilder | None:
        """Return a builder of first prompts that opens no service, or None if the environment has no such builder."""
        return None


class SingleTurnSpec(EnvironmentSpec):
    """The spec of an environment whose episodes are one prompt and one response."""

    class_path = "megarl.envs.environment:SingleTurn"

    def max_turns(self) -> int:
        return 1

    def max_row_tokens(self, context: int) -> int:
        longest_prompt = self.config.data.max_prompt_tokens or context
        return min(longest_prompt + self.config.rollout.max_new_tokens, context)
