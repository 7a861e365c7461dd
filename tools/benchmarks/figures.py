"""Formats repeated measurements as their mean and range."""

from collections.abc import Sequence
from statistics import fmean


def format_range(values: Sequence[float], spec: str = ".1f") -> str:
    """Return "mean (minimum to maximum)", with each number in the format `spec`."""
    return f"{fmean(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def format_speedup(baseline: Sequence[float], candidate: Sequence[float]) -> str:
    """Return the ratio of the mean times, with the lowest and highest ratio of any two measurements."""
    lowest, highest = min(baseline) / max(candidate), max(baseline) / min(candidate)
    return f"{fmean(baseline) / fmean(candidate):.2f}x ({lowest:.2f} to {highest:.2f})"
