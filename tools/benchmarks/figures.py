"""Measurements as text, with their spread."""

from collections.abc import Sequence
from statistics import fmean


def spread(values: Sequence[float], form: str = ".1f") -> str:
    return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """Of the means, and from the least to the most that any two measurements give."""
    return f"{fmean(above) / fmean(below):.2f}x ({min(above) / max(below):.2f} to {max(above) / min(below):.2f})"
