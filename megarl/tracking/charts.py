"""Deciding which chart, in which section of the report, shows each metric. Every name gets one, known or not."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Chart:
    """One chart of the report, with a curve for each of its metrics."""

    title: str
    metrics: tuple[str, ...]
    is_log: bool = False
    pattern: str = ""  # In the chart of a family, what its metrics' names have in common, such as `task/NAME/reward`.
    members: dict[str, str] = field(default_factory=dict)  # Each of those metrics' NAME.


@dataclass(frozen=True)
class Section:
    """A heading of the report. It has its own `charts`, and those of other metrics with one of its `prefixes`."""

    title: str
    prefixes: tuple[str, ...]
    charts: tuple[Chart, ...] = ()


SPEED = Section(
    "Time, speed and memory",
    ("time/", "speed/", "memory/", "parallel/"),
    (
        Chart("Time per step (seconds)", ("time/step",)),
        Chart("Time that the busiest engine generated (seconds)", ("time/generating",)),
        Chart("Throughput (tokens per second)", ("speed/rollout_tokens", "speed/update_tokens")),
        Chart("Saving from prefix sharing, and MFU", ("speed/shared", "speed/mfu")),
        Chart("Parallel layout (ranks)", ("parallel/tp", "parallel/pp", "parallel/cp", "parallel/ep", "parallel/dp")),
    ),
)
SECTIONS = (
    Section(
        "Learning",
        (),
        (
            Chart("Mean reward", ("reward/mean",)),
            Chart("Held-out accuracy", ("eval/accuracy",)),
            Chart("Held-out loss (nats per token)", ("eval/loss",)),
            Chart("KL divergence to the teacher (nats per token)", ("train/teacher_kl",)),
            Chart("Response length (tokens)", ("rollout/length", "eval/length")),
            Chart("Entropy (nats per token)", ("train/entropy",)),
            Chart("Loss", ("train/loss",)),
            Chart("Gradient norm", ("train/grad_norm", "critic/grad_norm")),
            Chart("Log-prob gap between engine and trainer", ("rollout/logprob_gap",), is_log=True),
            Chart(
                "Fraction truncated, constant or failed",
                ("rollout/truncated", "reward/constant_groups", "reward/failed"),
            ),
        ),
    ),
    Section("Tasks and sources", ("task/", "eval/source/")),
    Section("Rewards", ("reward/",), (Chart("Failed and timed-out episodes", ("reward/errors", "reward/timeouts")),)),
    Section("Curriculum", ("curriculum/",)),
    Section(
        "Agent",
        ("agent/", "eval/agent/"),
        (Chart("Turns and tool calls per episode", ("agent/turns", "agent/calls", "agent/tool_errors")),),
    ),
    Section("ACPO's probability bins", ("train/binN/",)),
    Section(
        "RISE's self-verification",
        ("critique/", "eval/critique/"),
        (
            Chart(
                "Critique accuracy in training",
                ("critique/accuracy", "critique/balanced_accuracy", "critique/commonest"),
            ),
            Chart(
                "Critique accuracy on held-out problems",
                ("eval/critique/accuracy", "eval/critique/balanced_accuracy", "eval/critique/commonest"),
            ),
        ),
    ),
    SPEED,
    Section(
        "Updates",
        ("train/", "advantage/", "correction/", "critic/"),
        (
            Chart("Fraction of tokens clipped", ("train/pg_clipfrac", "train/pg_clipfrac_lower", "correction/clipped")),
            Chart("Tokens trained, with and without prefix sharing", ("train/tokens", "train/row_tokens")),
        ),
    ),
    Section(
        "Rollouts",
        ("rollout/", "data/", "env/"),
        (Chart("Staleness (steps)", ("rollout/staleness", "rollout/max_staleness")),),
    ),
    Section(
        "Evaluation", ("eval/",), (Chart("Failed and timed-out held-out episodes", ("eval/errors", "eval/timeouts")),)
    ),
    Section("Other metrics", ("",)),
)

# A family's members share one chart for each measure. An entry gives that chart's pattern and its title.
_FAMILIES = {
    r"task/(?P<member>[^/]+)/(?P<measure>.+)": ("task/NAME/{}", "{} by task"),
    r"eval/source/(?P<member>.+)/(?P<measure>[^/]+)": ("eval/source/NAME/{}", "held-out {} by source"),
    r"reward/term/(?P<member>.+)": ("reward/term/NAME", "reward terms"),
    r"train/(?P<member>bin\d+)/(?P<measure>.+)": ("train/binN/{}", "{} by bin (bin 0 has the least likely tokens)"),
}


def arrange(names: Iterable[str]) -> dict[str, list[Chart]]:
    """Return the charts under each section's title, so that each of the metrics `names` is on exactly one."""
    unplaced = dict.fromkeys(names)
    arranged: dict[str, list[Chart]] = {section.title: [] for section in SECTIONS}

    def place(chart: Chart, section: Section) -> None:
        arranged[section.title].append(chart)
        for name in chart.metrics:
            del unplaced[name]

    for chart in _family_charts(unplaced):
        place(chart, _section_of(chart.pattern))
    for section in SECTIONS:
        for chart in section.charts:
            if present := tuple(name for name in chart.metrics if name in unplaced):
                place(replace(chart, metrics=present), section)
    for name in list(unplaced):
        place(Chart(name, (name,)), _section_of(name))
    return arranged


def _family_charts(names: Iterable[str]) -> list[Chart]:
    families: dict[tuple[str, str], dict[str, str]] = {}
    for name in names:
        for expression, (pattern, title) in _FAMILIES.items():
            if found := re.fullmatch(expression, name):
                measure = found.groupdict().get("measure", "")
                key = pattern.format(measure), title.format(re.sub("^eval/", "held-out ", measure))
                families.setdefault(key, {})[name] = found["member"]
    return [
        Chart(title[0].upper() + title[1:], tuple(members), pattern=pattern, members=members)
        for (pattern, title), members in families.items()
    ]


def _section_of(name: str) -> Section:
    """Return the section with the longest prefix of `name`."""
    matches = [(prefix, section) for section in SECTIONS for prefix in section.prefixes if name.startswith(prefix)]
    return max(matches, key=lambda match: len(match[0]))[1]
