"""The list of the report's charts, and the code that draws them as SVG."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import cycle
from statistics import fmean
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from megarl.core.records import Metrics

_POINTS = 500  # A longer curve is averaged down to about this many points.
_DASHES = ("-", "--", ":", "-.", (0, (8, 3)))
_STYLE = {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


@dataclass(frozen=True)
class Chart:
    """One chart of the report, with a curve for each metric that matches one of its patterns."""

    title: str
    metrics: tuple[str, ...]  # Names, which may hold `*`.
    scale: str = "linear"


SECTIONS = {
    "Learning": [
        Chart("Mean reward", ("reward/mean",)),
        Chart("Held-out accuracy", ("eval/accuracy", "eval/source/*/accuracy")),
        Chart("Held-out loss (nats per token)", ("eval/loss",)),
        Chart("KL divergence to the teacher (nats per token)", ("train/teacher_kl",)),
        Chart("Response length (tokens)", ("rollout/length", "eval/length")),
        Chart("Entropy (nats per token)", ("train/entropy",)),
        Chart("Fraction of tokens clipped", ("train/pg_clipfrac*", "correction/clipped")),
        Chart("Log-prob gap between engine and trainer", ("rollout/logprob_gap",), "log"),
        Chart("Gradient norm", ("*/grad_norm",)),
        Chart(
            "Fraction truncated, constant or failed",
            ("rollout/truncated", "reward/constant_groups", "reward/failed"),
        ),
    ],
    "Speed": [
        Chart("Time by phase (seconds)", ("time/step", "time/rollout", "time/update", "time/push", "time/handover")),
        Chart("Throughput (tokens per second)", ("speed/*_tokens",)),
        Chart("Saving from prefix sharing, and MFU", ("speed/shared", "speed/mfu")),
        Chart("Staleness (steps)", ("rollout/*staleness",)),
    ],
    "ACPO's probability bins (bin 0 has the least likely tokens)": [
        Chart("Clip width", ("train/bin*/width",)),
        Chart("Standard deviation of the importance ratio", ("train/bin*/deviation",)),
        Chart("Tokens in each bin", ("train/bin*/count",)),
    ],
    "RISE's self-verification": [
        Chart("Critique accuracy in training", ("critique/accuracy", "critique/commonest")),
        Chart("Critique accuracy on held-out problems", ("eval/critique/accuracy", "eval/critique/commonest")),
    ],
    "Agent": [
        Chart("Turns and tool calls per episode", ("agent/turns", "agent/calls", "agent/tool_errors")),
        Chart("Fraction of tool calls that are valid", ("*agent/valid_call_rate",)),
    ],
}


def draw(chart: Chart, runs: list[list[Metrics]]) -> str | None:
    """Return the chart as SVG, or None if no run has its metrics. `runs` holds each run's lines of metrics.

    With several runs, the colour shows the run and the dash pattern shows the metric.
    """
    known = dict.fromkeys(name for lines in runs for line in lines for name in line)
    if not (names := [name for pattern in chart.metrics for name in known if fnmatch(name, pattern)]):
        return None
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure, legend = Figure(figsize=(4.2, 2.7), layout="constrained"), []
        axes = figure.subplots()
        for number, (name, dashes) in enumerate(zip(names, cycle(_DASHES), strict=False)):
            look: dict[str, Any] = {"color": "0.3", "linestyle": dashes} if runs[1:] else {"color": f"C{number}"}
            legend.append(Line2D([], [], label=name.replace("$", ""), **look))
            for run, lines in enumerate(runs):
                if points := list(_points(lines, name, chart.scale)):
                    colour: dict[str, Any] = {"color": f"C{run}"} if runs[1:] else {}
                    axes.plot(*zip(*points, strict=True), marker="." if len(points) < 30 else "", **look | colour)
        axes.set(xlabel="step", yscale=chart.scale if axes.lines else "linear")
        if axes.get_yscale() == "linear":
            axes.axhline(0, linewidth=0)  # Keeps 0 in view, or a tiny change would fill the chart.
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.25)
        if names[1:]:
            figure.legend(handles=legend, loc="outside upper left", ncols=2, frameon=False, fontsize=8)
        figure.savefig(svg := io.StringIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _points(lines: list[Metrics], name: str, scale: str) -> Iterator[tuple[float, float]]:
    """Yield a metric's (step, value) points, averaging neighbours if there are more than `_POINTS`."""
    found = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
    found = [point for point in found if scale != "log" or point[1] > 0]
    width = max(math.ceil(len(found) / _POINTS), 1)
    for start in range(0, len(found), width):
        steps, values = zip(*found[start : start + width], strict=True)
        yield fmean(steps), fmean(values)
