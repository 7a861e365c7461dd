"""A plain tool and an async one. Each has a way to fail."""

from datetime import date
from typing import Annotated

from megarl import ServiceError, ToolError


def days_between(start: Annotated[date, "Such as 1969-07-20."], end: date = date(2000, 1, 1)) -> int:
    """Count the days from one date to a later one."""
    if end < start:
        raise ToolError("`end` is before `start`.")
    return (end - start).days


async def weather(cities: list[str]) -> dict:
    """Give each city's temperature."""
    if "Atlantis" in cities:
        raise ServiceError("The weather service is down.")
    return {city: len(city) for city in cities}
