"""Checks and opens the source of rows that `megarl.config.row_sources` selects."""

import importlib
from typing import TYPE_CHECKING

from megarl.config.row_sources import needs_engines, row_source
from megarl.config.schema import Config
from megarl.core.system.stop import StopRequest
from megarl.models.architecture import Architecture
from megarl.planning.job import Job
from megarl.rollout.sources.interface import OfflineSource, RolloutSource
from megarl.rollout.sources.ranks import Ranks

if TYPE_CHECKING:
    from megarl.rollout.coordinator import CoordinatorHandle


def check_source_settings(config: Config) -> None:
    """Raise UserError for settings that the source cannot use. This runs before the model is opened."""
    if not needs_engines(config):
        _offline_source(config).check_settings(config)


def source_has_routes(config: Config) -> bool:
    """Return whether the source's rows can have the sampler's routes, which routing replay needs."""
    return needs_engines(config) or _offline_source(config).has_routes(config)


def check_source_rows(config: Config, model: Architecture) -> None:
    """Raise UserError if the source's first rows do not suit the model. This runs before any weights load."""
    if not needs_engines(config):
        _offline_source(config).check_rows(config, model)


def open_source(job: Job, coordinator: "CoordinatorHandle | None", stop: StopRequest, ranks: Ranks) -> RolloutSource:
    """Return this rank's source of rows. `coordinator` is the Ray actor, or None if the source needs no engines."""
    if not needs_engines(job.config):
        return _offline_source(job.config).for_rank(job, ranks)
    from megarl.rollout.sources.live import LiveSource  # It imports Ray, which other sources run without.

    assert coordinator is not None
    return LiveSource(coordinator, stop)


def _offline_source(config: Config) -> type[OfflineSource]:
    source: type[OfflineSource] = importlib.import_module(f"{__package__}.{row_source(config).name}").SOURCE
    return source
