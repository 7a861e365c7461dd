"""Chooses the tokens that end a response: the model's EOS, its chat's end of turn, and `rollout.stop_token_ids`."""

from typing import Any

from megarl.checkpoint.model_folder import ModelFolder
from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.records import Ints, Problem
from megarl.data.chat_template import end_of_turn_id
from megarl.data.prompts import is_chat

_MAX_STOP_STRINGS = 31  # SGLang takes 32, and the agent adds one.


class StopTokens:
    """The stop ids of plain prompts and of chats. The constructor raises UserError for unusable stop settings."""

    def __init__(self, config: Config, model: ModelFolder, tokenizer: Any) -> None:
        rollout, size = config.rollout, model.architecture.vocabulary
        if beyond := [number for number in rollout.stop_token_ids if number >= size]:
            raise UserError(f"rollout.stop_token_ids must be below the model's vocab_size, {size}. Remove {beyond[0]}.")
        if "" in rollout.stop or len(rollout.stop) > _MAX_STOP_STRINGS:
            raise UserError(f"rollout.stop takes at most {_MAX_STOP_STRINGS} strings, and none of them may be empty.")
        self._config, self.end_of_turn = config, end_of_turn_id(config, tokenizer)
        own = set(rollout.stop_token_ids)
        if rollout.ignore_eos:
            self.plain = self.chat = tuple(sorted(own))
            return
        self.plain = tuple(sorted(own.union(model.stop_ids(tokenizer))))
        self.chat = self.plain if self.end_of_turn is None else tuple(sorted({*self.plain, self.end_of_turn}))

    def for_prompt(self, problem: Problem, prompt_ids: Ints) -> tuple[int, ...]:
        """Return a prompt's stop ids. A plain prompt that contains the end-of-turn token is treated as a chat."""
        is_named = self._config.rollout.end_of_turn != "auto"
        ends_turn = is_named or is_chat(problem, self._config.data) or self.end_of_turn in prompt_ids
        return self.chat if ends_turn else self.plain
