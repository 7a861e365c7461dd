"""An agent for LangChain. It reads its problem from standard input, and prints its answer."""

import json
import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI


def add(a: int, b: int) -> int:
    """Add a and b."""
    return a + b


agent = create_agent(ChatOpenAI(model="policy", streaming=True), tools=[add])
state = agent.invoke({"messages": json.load(sys.stdin)["prompt"]}, {"recursion_limit": 6})
print(state["messages"][-1].text)
