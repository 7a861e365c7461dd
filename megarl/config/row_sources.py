"""Which source a run takes its training rows from, and what that source needs.

This is the only place that decides. Planning and launching need the answer before any source exists, so it is part of
the config. A source is implemented by the module of the same name in `megarl.rollout.sources`. To add one, write that
module and add a line to `_SOURCES`.
"""

from dataclasses import dataclass
from operator import attrgetter

from megarl.config.schema import Config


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
    return source.name if source.value else f"{source.name} of {attrgetter(source.setting)(config)}"


def overrides_for_live_source() -> list[str]:
    """Return the overrides that unset every source's own key. An evaluation samples, whatever the run trained on."""
    return [f"{source.setting}=null" for source in _SOURCES if source.value is None]
