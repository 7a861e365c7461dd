"""Which source a run takes its training rows from, and what that source needs.

This is the only place that decides. Planning and launching need the answer before any source exists, so it is part of
the config. A source is implemented by the module of the same name in `megarl.rollout.sources`. To add one, write that
module and add a line to `_SOURCES`.
"""

from dataclasses import dataclass, replace
from operator import attrgetter

from megarl.config.schema import Config, LoraConfig


@dataclass(frozen=True)
class RowSource:
    """What is known about a source of rows from the config alone."""

    name: str  # Its module in megarl.rollout.sources.
    setting: str = ""  # The config key that selects it.
    value: str | None = None  # The value of that key that selects it. With None, any value does.
    needs_engines: bool = False  # It samples, and so also needs Ray, an environment and a reward.
    reads_data: bool = False  # It reads data.train, in epochs, and can evaluate on data.eval.

    def is_selected_by(self, config: Config) -> bool:
        given = attrgetter(self.setting)(config)
        return bool(given) if self.value is None else given == self.value


LIVE = RowSource("live", needs_engines=True, reads_data=True)

# The first that the config selects is used. If it selects none, rows are sampled live.
_SOURCES = [
    RowSource("replay", setting="rollout.replay"),
    RowSource("supervised", setting="algorithm.objective", value="sft", reads_data=True),
]


def row_source(config: Config) -> RowSource:
    """Return the source that the run takes its rows from."""
    return next((source for source in _SOURCES if source.is_selected_by(config)), LIVE)


def needs_engines(config: Config) -> bool:
    """Return whether the run starts inference engines."""
    return row_source(config).needs_engines


def describe_source(config: Config) -> str:
    """Name a source other than the live one for a message, as in "replay of runs/a/rollouts"."""
    source = row_source(config)
    return f"{source.name} data" if source.value else f"{source.name} of {attrgetter(source.setting)(config)}"


def for_evaluation(config: Config) -> Config:
    """Return a copy of a config that samples, whatever it trained on. It has neither training data nor new adapters."""
    algorithm = config.algorithm
    if algorithm.is_supervised:
        algorithm = replace(algorithm, objective="clipped", advantage="group")
    data, rollout = replace(config.data, train=None), replace(config.rollout, replay=None)
    tasks = {name: task | {"weight": 0.0} for name, task in config.tasks.items()}
    return replace(config, algorithm=algorithm, data=data, rollout=rollout, lora=LoraConfig(), tasks=tasks)
