"""The geometry of the report's charts: axes, curves and stacked areas. templates/figure.html turns it into SVG.

matplotlib only chooses the ticks. A whole figure takes it about 0.1 s and 17 kB, and a run can log hundreds of metrics.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from megarl.core.records import Floats

SIZE = 500  # Paths are in whole numbers, within a square of this side.
_MAX_POINTS = 150  # A longer series is averaged down to this many points.
_MAX_DOTS = 30  # A series this short has a dot at each point.
_MAX_MAGNITUDE = 1e300  # Sums and axes of larger values overflow.


class TooLargeError(ValueError):
    """A chart's values are too close to the largest float to be drawn."""


@dataclass(frozen=True)
class Series:
    """A metric's values, and the steps that have them."""

    steps: Floats
    values: Floats


@dataclass(frozen=True)
class Axis:
    """The range of an axis and its ticks. Those of a logarithmic axis are exponents."""

    low: float
    high: float
    ticks: Sequence[float]
    is_log: bool = False

    @classmethod
    def of_steps(cls, first: float, last: float) -> "Axis":
        """Return an axis with half a step to spare at each end, where a step's bar ends."""
        _check_magnitude(first, last)
        spare = max(0.5, abs(last) * 1e-9)
        low, high = first - spare, last + spare
        ticks = MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]).tick_values(low, high)
        return cls(low, high, [tick for tick in ticks if low <= tick <= high])

    @classmethod
    def of_values(cls, series: Sequence[Series], prefers_log: bool = False) -> "Axis":
        """Return an axis that holds all the values. It is logarithmic only if they are all positive."""
        values = np.concatenate([each.values for each in series])
        low, high = float(values.min()), float(values.max())
        _check_magnitude(low, high)
        if is_log := prefers_log and low > 0:
            low, high = math.floor(math.log10(low)), math.floor(math.log10(high)) + 1
        else:  # 0 stays in view, or a tiny change would fill the chart.
            low, high = min(low, 0), max(high, 0) if low or high else 1
        is_whole = is_log or (high - low > 1 and bool(np.all(values == values.round())))
        ticks = MaxNLocator(5, integer=is_whole, steps=[1, 2, 5, 10]).tick_values(low, high)
        return cls(ticks[0], ticks[-1], list(ticks), is_log)

    def fraction(self, values: Floats) -> Floats:
        """Return how far along the axis each value lies, from 0 to 1."""
        return ((np.log10(values) if self.is_log else values) - self.low) / (self.high - self.low)

    def labels(self) -> list[tuple[float, str]]:
        """Return each tick's percentage of the way along the axis, and its text."""
        return [
            (100 * (tick - self.low) / (self.high - self.low), f"1e{tick:.0f}" if self.is_log else format_number(tick))
            for tick in self.ticks
        ]


@dataclass(frozen=True)
class Curve:
    """The SVG paths that draw one series."""

    line: str
    dots: str  # Empty for a long series.
    band: str  # From the lowest to the highest of the values that each point averages. Empty if none does.


def curve(series: Series, x: Axis, y: Axis) -> Curve:
    """Return the paths of a series. The band keeps in view a spike that averaging would hide."""
    starts = _bucket_starts(series)
    steps = _means(series.steps, starts)
    points = _points(steps, _means(series.values, starts), x, y)
    dots = "".join(f"M{across} {down}h0" for across, down in points) if len(points) <= _MAX_DOTS else ""
    band = ""
    if len(starts) < len(series.values):
        lowest, highest = (extreme.reduceat(series.values, starts) for extreme in (np.minimum, np.maximum))
        band = _path(_points(steps, highest, x, y) + _points(steps, lowest, x, y)[::-1])
    return Curve(_path(points), dots, band)


def averaged(series: Series) -> Series:
    """Return the series with neighbouring values averaged, as it is drawn."""
    starts = _bucket_starts(series)
    return Series(_means(series.steps, starts), _means(series.values, starts))


def bars(series: Series, x: Axis, y: Axis) -> str:
    """Return the outline of bars that touch, with one for each step or for the mean of neighbouring steps."""
    starts = _bucket_starts(series)
    lefts, rights = series.steps[starts] - 0.5, series.steps[np.append(starts[1:], len(series.steps)) - 1] + 0.5
    edges = np.stack([lefts, rights], axis=1).ravel()
    heights = _means(series.values, starts).repeat(2)
    return _path(_points(np.r_[edges[0], edges, edges[-1]], np.r_[0, heights, 0], x, y))


def format_number(value: float) -> str:
    """Return a value in a few characters, such as 0.25, 1200, 35k or 2e-5."""
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(unit, 9999.5) <= abs(value) < 1e12:
            return f"{value / unit:.4g}{suffix}"
    if value == 0 or 1e-3 <= abs(value) < 1e4:
        return f"{value + 0:.{4 if abs(value) >= 10 else 3}g}"  # Adding 0 turns -0 into 0.
    return np.format_float_scientific(value, precision=2, trim="-", exp_digits=1).replace(".e", "e").replace("+", "")


def _check_magnitude(low: float, high: float) -> None:
    if not max(abs(low), abs(high)) <= _MAX_MAGNITUDE:
        raise TooLargeError(f"it has a number beyond {format_number(_MAX_MAGNITUDE)}")


def _bucket_starts(series: Series) -> np.ndarray:
    """Return where each run of values to average begins. Their lengths differ by at most one."""
    buckets = min(len(series.values), _MAX_POINTS)
    return np.arange(buckets) * len(series.values) // buckets


def _means(values: Floats, starts: np.ndarray) -> Floats:
    means: Floats = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
    return means


def _points(steps: Floats, values: Floats, x: Axis, y: Axis) -> list[list[int]]:
    fractions = np.stack([x.fraction(steps), 1 - y.fraction(values)], axis=1)
    points: list[list[int]] = (fractions * SIZE).round().astype(int).tolist()
    return points


def _path(points: list[list[int]]) -> str:
    """Return a path through the points, in relative moves, which take fewer digits."""
    (across, down), moves = points[0], np.diff(points, axis=0).ravel().tolist()
    return f"m{across} {down} " + " ".join(map(str, moves))
