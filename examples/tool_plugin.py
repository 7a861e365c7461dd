"""Two tool plug-ins. Use one with rollout.environment=agent 'agent.tools=[examples/tool_plugin.py:add]'"""

from datetime import date
from typing import Annotated

from megarl import ToolError


def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


def days_between(start: Annotated[date, "Such as 1969-07-20."], end: date) -> int:
    """Count the days from one date to a later one."""
    if end < start:
        raise ToolError("`end` is before `start`.")
    return (end - start).days
