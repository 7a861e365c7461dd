"""Filling the report's charts with runs' metrics: each chart's axes, curves, colours and legend."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, batched, chain

import numpy as np
from matplotlib.colors import TABLEAU_COLORS

from megarl.core.records import Metrics
from megarl.tracking.charts import SPEED, Chart, arrange
from megarl.tracking.metric_reference import METRICS, OMITTED_IF_ZERO
from megarl.tracking.phases import PHASE_METRICS, seconds_by_phase
from megarl.tracking.plots import Axis, Curve, Series, TooLargeError, averaged, bars, curve, format_number

Span = tuple[float, float]  # The first and the last step.

_COLOURS = [str(colour) for colour in TABLEAU_COLORS.values()]
_DASHES = ["", "7 4", "1.5 3.5", "9 3 1.5 3", "3 8"]
_PHASE_COLOURS = ["#76b7b2", "#b07aa1", "#edc948", "#4e5d8a", "#ff9da7", "#bab0ac"]  # None is a run's colour.
_GREY = "#5a6475"
_MAX_BANDS = 2  # On a chart with more curves, the bands would hide each other.


@dataclass(frozen=True)
class Key:
    """One entry of a legend."""

    label: str
    colour: str
    dashes: str = ""
    values: list[tuple[str, str]] = field(default_factory=list)  # A number from each run, and its text's colour.


@dataclass
class Figure:
    """What templates/figure.html draws. Without axes, it shows `problem` in their place."""

    title: str
    metrics: tuple[str, ...]
    subtitle: str = ""
    meaning: str = ""
    axes: tuple[Axis, Axis] | None = None
    curves: list[tuple[Key, Curve]] = field(default_factory=list)
    areas: list[tuple[Key, str]] = field(default_factory=list)  # In the order in which they are painted.
    legend: list[Key] = field(default_factory=list)
    problem: str = "Every value is null."

    @property
    def has_bands(self) -> bool:
        return len(self.curves) <= _MAX_BANDS


def run_colour(number: int) -> str:
    """Return the colour of the run at this place in the report."""
    return _COLOURS[number % len(_COLOURS)]


def draw_sections(runs: list[tuple[str, list[Metrics]]]) -> dict[str, list[Figure]]:
    """Return the figures under each section's title, given each run's name and its lines of metrics."""
    if not (steps := [line["step"] for _, lines in runs for line in lines]):
        return {}
    span = min(steps), max(steps)  # Every chart shows the same steps.
    series = [_series_by_name(lines) for _, lines in runs]
    with np.errstate(over="ignore", invalid="ignore"):  # An axis refuses the result.
        stacks = _stacks(runs, span)
    is_stacked = any(stack.areas for stack in stacks)
    names = [name for name in chain(*series) if not (is_stacked and name in PHASE_METRICS)]
    sections = {}
    for title, charts in arrange(names).items():
        members = list(dict.fromkeys(member for chart in charts for member in chart.members.values()))
        figures = [figure for chart in charts for figure in _line_figures(chart, members, series, span)]
        sections[title] = stacks + figures if title == SPEED.title else figures
    return {title: figures for title, figures in sections.items() if figures}


def _series_by_name(lines: list[Metrics]) -> dict[str, Series]:
    """Return each metric's values that are not null. The fullest line gives the order of the names."""
    fullest = sorted(lines, key=len)[-1:]
    names = dict.fromkeys(chain(*fullest, *lines))
    table = np.array([[*map(line.get, names)] for line in lines], float)  # None becomes NaN.
    columns = dict(zip(names, table.T, strict=True))
    steps = columns.pop("step", np.empty(0))
    is_training_step = np.array(["time/step" in line for line in lines], bool)
    for name in OMITTED_IF_ZERO & columns.keys():
        columns[name][np.isnan(columns[name]) & is_training_step] = 0
    return {name: Series(steps[~np.isnan(values)], values[~np.isnan(values)]) for name, values in columns.items()}


def _line_figures(chart: Chart, members: list[str], runs: list[dict[str, Series]], span: Span) -> Iterator[Figure]:
    """Yield a chart as one figure, or as several if it has more metrics than there are looks to tell them apart.

    A look is a colour. With several runs, the colour shows the run and a look is a dash pattern. A family's member has
    the same look on every chart of its section, whose `members` these are.
    """
    looks = len(_DASHES if runs[1:] else _COLOURS)
    by_member = {member: name for name, member in chart.members.items()}
    slots = [by_member.get(member) for member in members] if by_member else list(chart.metrics)
    batches = [{name: look for look, name in enumerate(batch) if name is not None} for batch in batched(slots, looks)]
    parts = [part for part in batches if part]
    for number, part in enumerate(parts, 1):
        title = f"{chart.title} ({number} of {len(parts)})" if parts[1:] else chart.title
        meaning = METRICS.get(chart.pattern, "") or " ".join(f"{n}: {METRICS[n]}" for n in part if n in METRICS)
        figure = Figure(title, tuple(part), chart.pattern, meaning)
        try:
            _add_curves(figure, chart, part, runs, span)
        except TooLargeError as error:
            figure.problem = f"This chart cannot be drawn, since {error}."
        yield figure


def _add_curves(figure: Figure, chart: Chart, looks: dict[str, int], runs: list[dict[str, Series]], span: Span) -> None:
    """Give a figure the legend, axes and curves of the metrics in `looks`."""
    found = {name: {n: run[name] for n, run in enumerate(runs) if name in run} for name in looks}
    found = {name: {n: each for n, each in by_run.items() if len(each.values)} for name, by_run in found.items()}
    is_compared = len(runs) > 1
    for name, look in looks.items():
        label = "last" if name == chart.title else chart.members.get(name, name)
        last = [(format_number(s.values[-1]), run_colour(n) if is_compared else "") for n, s in found[name].items()]
        colour, dashes = (_GREY, _DASHES[look]) if is_compared else (_COLOURS[look], "")
        figure.legend.append(Key(label, colour, dashes, last or [("null", "")]))
    if not (every := [each for by_run in found.values() for each in by_run.values()]):
        return
    x, y = Axis.of_steps(*span), Axis.of_values(every, chart.is_log)
    if len(every) > _MAX_BANDS:  # Only the averages are drawn.
        y = Axis.of_values([averaged(each) for each in every], y.is_log)
    figure.axes = x, y
    for key, by_run in zip(figure.legend, found.values(), strict=True):
        for number, each in by_run.items():
            colour = run_colour(number) if is_compared else key.colour
            figure.curves.append((Key(key.label, colour, key.dashes), curve(each, x, y)))


def _stacks(runs: list[tuple[str, list[Metrics]]], span: Span) -> list[Figure]:
    """Return a figure of each run's time by phase. All have the same axes, so that they can be compared."""
    timed = [(name, phases) for name, lines in runs if (phases := seconds_by_phase(lines))]
    if not timed:
        return []
    title, metrics = "Time by phase (seconds)", PHASE_METRICS
    tops = [list(accumulate(phases.values(), lambda a, b: Series(a.steps, a.values + b.values))) for _, phases in timed]
    try:
        x, y = Axis.of_steps(*span), Axis.of_values([averaged(top[-1]) for top in tops])
    except TooLargeError as error:
        return [Figure(title, (), problem=f"This chart cannot be drawn, since {error}.")]
    figures = []
    for (name, phases), top in zip(timed, tops, strict=True):
        total = top[-1].values.sum() or 1
        legend = [
            Key(phase, colour, values=[(f"{seconds.values.sum() / total:.0%}", "")])
            for (phase, seconds), colour in zip(phases.items(), _PHASE_COLOURS, strict=True)
        ]
        # Each area rises from 0, so the highest is painted first.
        areas = [(key, bars(each, x, y)) for key, each in zip(legend, top, strict=True)][::-1]
        meaning = "The parts add up to time/step. The legend gives each one's share of the run."
        figures.append(Figure(title, metrics, name if runs[1:] else "", meaning, (x, y), areas=areas, legend=legend))
    return figures
