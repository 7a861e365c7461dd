"""The limits and start-up checks of a user's own agent."""

import shutil
from pathlib import Path

from megarl.core.errors import UserError, missing_path
from megarl.core.files import user_path
from megarl.envs.spec import EnvironmentSpec


class ExternalSpec(EnvironmentSpec):
    """The spec of an agent that calls the policy through the endpoint."""

    class_path = "megarl.envs.external.environment:External"
    always_uses_chat_template = True
    shows_first_prompt = False

    def max_turns(self) -> int:
        return self.config.agent.max_calls

    def check_setup(self) -> None:
        if not self.config.agent.command:
            return
        program, *arguments = expanded(self.config.agent.command)
        if not shutil.which(program):
            raise UserError(
                f"agent.command: there is no program {program!r}. Write a list, such as [python, agent.py]."
            )
        if arguments and arguments[0].endswith(".py") and not Path(arguments[0]).exists():
            raise missing_path("agent.command", arguments[0])


def expanded(command: list[str]) -> list[str]:
    """Return a command with `~/` expanded, as a shell would."""
    return [str(user_path(word)) if word.startswith("~/") else word for word in command]
