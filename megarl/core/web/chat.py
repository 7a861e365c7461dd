"""A client for a language model behind an OpenAI-compatible endpoint, such as the judge or the summariser.

It builds on `Service` rather than the `openai` package, which has no rate limit, no pause that requests share after a
429 and no cap on a reply's size, and which takes a base URL where the config has the endpoint's full one.
"""

from dataclasses import dataclass
from typing import Any

from megarl.core.errors import ServiceError
from megarl.core.web.client import Reply, RequestLimits, RetryableError, Service, bearer


@dataclass(frozen=True)
class Completion:
    """A model's reply."""

    text: str  # What follows the model's reasoning.
    is_cut_off: bool  # Whether it reached the token limit.


class ChatService(Service):
    """Sends single-message chats to `url`, which is the full chat-completions URL.

    Each request carries those of `fields` that are not None. `options_setting` is the config key that changes them.
    """

    def __init__(
        self,
        name: str,
        url: str,
        key_variable: str,
        limits: RequestLimits,
        fields: dict[str, Any],
        options_setting: str,
    ) -> None:
        super().__init__(name, url, limits, bearer(key_variable))
        self._fields = {field: value for field, value in fields.items() if value is not None}
        self._options_setting = options_setting

    async def ask(self, prompt: str) -> Completion:
        """Send `prompt` as one user message, and return the reply."""
        body = {"messages": [{"role": "user", "content": prompt}], **self._fields}
        return await self.call(self._read, "POST", json=body)

    def _read(self, reply: Reply) -> Completion:
        if reply.status in (400, 422):
            raise ServiceError(
                f"{reply.as_error()} The request had the fields {', '.join(self._fields)}. {self._options_setting} "
                f"changes them, and a null removes one, as in {self._options_setting}.temperature=null."
            )
        match reply.json():
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                # A server that returns reasoning in a field of its own sends no content until the reasoning ends.
                if isinstance(content := message.get("content") or "", str):
                    return Completion(_without_reasoning(content), choice.get("finish_reason") == "length")
        raise RetryableError(f"{self.name} sent no text in choices[0].message.content")


def _without_reasoning(content: str) -> str:
    answer = content.rpartition("</think>")[2].strip()
    return "" if answer.startswith("<think>") else answer
