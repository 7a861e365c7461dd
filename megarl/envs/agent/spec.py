"""The agent's limits and start-up checks."""

from typing import Any

from megarl.envs.spec import EnvironmentSpec, PromptBuilder


class AgentSpec(EnvironmentSpec):
    """The spec of the tool-using agent, whose limits are in the config's `agent` section."""

    class_path = "megarl.envs.agent.environment:Agent"
    always_uses_chat_template = True

    def max_turns(self) -> int:
        return self.config.agent.max_turns

    def max_concurrent_episodes(self) -> int:
        return self.config.agent.concurrency

    def check_setup(self) -> None:
        from megarl.envs.agent.research.web_search import check_search_key

        check_search_key(self.config)

    def prompt_warnings(self, tokenizer: Any) -> list[str]:
        from megarl.envs.agent.tool_formats import choose_tool_format, formats_shown_in

        chosen, shown = choose_tool_format(self.config, tokenizer), formats_shown_in(self.config.data.system or "")
        if not shown or chosen in shown:
            return []
        return [
            f"data.system asks for tool calls in the {shown[0].name} format, and they are parsed as {chosen.name}. "
            "Rewrite it, or set agent.tool_format"
        ]

    def prompt_builder(self, tokenizer: Any) -> PromptBuilder:
        from megarl.envs.agent.prompts import AgentPrompts
        from megarl.envs.agent.toolbox import tool_schemas

        return AgentPrompts(self.config, tokenizer, tool_schemas(self.config))
