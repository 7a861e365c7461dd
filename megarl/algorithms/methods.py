"""Builds the objective and the advantage estimator that a config names, whether built in or the user's."""

import pkgutil
from collections.abc import Callable
from typing import Any

from megarl.algorithms.advantages.interface import Estimator
from megarl.algorithms.objectives.interface import Objective
from megarl.config.methods import ADVANTAGES, OBJECTIVES, Needs
from megarl.config.plugin_settings import with_declared_defaults
from megarl.config.schema import AlgorithmConfig
from megarl.core.errors import UserError
from megarl.core.plugins import load_plugin
from megarl.core.records import Floats

# Maps one row's per-token rewards and the critic's values, both [tokens], to its advantages, [tokens].
CriticEstimator = Callable[[Floats, Floats, AlgorithmConfig], Floats]


def make_objective(config: AlgorithmConfig) -> Objective:
    """Return the objective that `algorithm.objective` names."""
    entry = OBJECTIVES.get(config.objective)
    if entry is None:
        return _make_plugin_objective(config)
    objective: Objective = pkgutil.resolve_name(f"megarl.algorithms.objectives.{entry.code}")(config)
    objective.needs, objective.passes = entry.needs, entry.passes
    return objective


def make_estimator(config: AlgorithmConfig) -> Estimator | None:
    """Return the estimator of per-episode advantages, or None if they are per token and come from a critic."""
    estimator: Estimator | None = None if config.has_critic else _load_estimator(config.advantage)
    return estimator


def make_critic_estimator(config: AlgorithmConfig) -> CriticEstimator:
    """Return the estimator of per-token advantages, for a config that has a critic."""
    estimator: CriticEstimator = _load_estimator(config.advantage)
    return estimator


def _load_estimator(name: str) -> Any:
    if entry := ADVANTAGES.get(name):
        return pkgutil.resolve_name(f"megarl.algorithms.advantages.{entry.code}")
    return load_plugin("algorithm.advantage", name)


def _make_plugin_objective(config: AlgorithmConfig) -> Objective:
    named = f"algorithm.objective: {config.objective}"
    kind = load_plugin("algorithm.objective", config.objective)
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise UserError(f"{named} must be a subclass of megarl.Objective.")
    objective = kind(with_declared_defaults(config, kind))
    if not isinstance(objective.needs, Needs) or isinstance(objective.needs.fields, str):
        raise UserError(f'{named} must set `needs` to a megarl.Needs, such as Needs(fields=("values",)).')
    # Memory is planned before any plug-in is loaded, so only the config can add a model.
    if objective.needs.critic and not config.has_critic:
        raise UserError(f"{named} needs a critic. Set algorithm.advantage=gae.")
    if objective.needs.reference and not config.has_reference:
        raise UserError(f"{named} needs a reference policy. Set algorithm.kl_coef above 0.")
    return objective
