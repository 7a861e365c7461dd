"""An agent for the OpenAI Agents SDK. It reads its problem from standard input, and prints its answer."""

import json
import sys

from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled

set_default_openai_api("chat_completions")  # The SDK's default is the Responses API, which megarl does not serve.
set_tracing_disabled(True)  # Traces would be sent to OpenAI.


@function_tool
def add(a: int, b: int) -> int:
    """Add a and b."""
    return a + b


agent = Agent(name="Adder", model="policy", tools=[add])
print(Runner.run_sync(agent, json.load(sys.stdin)["prompt"], max_turns=3).final_output)
