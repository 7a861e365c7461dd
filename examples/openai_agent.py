"""An agent for the `openai` client, which may call one tool before it answers."""

import json
from typing import Any

from openai import AsyncOpenAI

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS: Any = [{"type": "function", "function": {"name": "add", "description": "Add a and b.", "parameters": NUMBERS}}]


async def solve(problem: Any, base_url: str, api_key: str) -> str:
    client, messages = AsyncOpenAI(base_url=base_url, api_key=api_key), list(problem.prompt)
    for _ in range(2):
        reply: Any = (await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)).choices[0]
        if not reply.message.tool_calls:
            break
        messages.append(reply.message)
        for call in reply.message.tool_calls:
            numbers = json.loads(call.function.arguments).values()
            result = sum(numbers) if all(isinstance(number, int) for number in numbers) else "Give whole numbers."
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return reply.message.content or ""
