"""From a config's names to its objective and its advantage estimator, built in or the user's."""

from megarl.algorithms.advantages.group_relative import Estimator, group_advantages
from megarl.algorithms.objectives.acpo import Acpo
from megarl.algorithms.objectives.ar_lopti import ArLopti
from megarl.algorithms.objectives.cispo import Cispo
from megarl.algorithms.objectives.clipped import Clipped
from megarl.algorithms.objectives.entropy_selection import EntropyBottom, EntropyTop
from megarl.algorithms.objectives.interface import Objective
from megarl.config.schema import AlgorithmConfig
from megarl.core.errors import UserError
from megarl.core.plugins import load_plugin

_OBJECTIVES: dict[str, type[Objective]] = {
    "clipped": Clipped,
    "acpo": Acpo,
    "cispo": Cispo,
    "ar_lopti": ArLopti,
    "entropy_top": EntropyTop,
    "entropy_bottom": EntropyBottom,
}


def make_objective(config: AlgorithmConfig) -> Objective:
    kind = _OBJECTIVES.get(config.objective) or load_plugin("algorithm.objective", config.objective)
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise UserError(f"algorithm.objective: {config.objective} must be a subclass of megarl.Objective.")
    return kind(config)


def make_estimator(config: AlgorithmConfig) -> Estimator | None:
    """None for GAE, whose advantages are per token and come from the critic."""
    if config.advantage == "gae":
        return None
    if config.advantage == "group":
        return lambda rewards, groups, config: group_advantages(rewards, groups, config.std, config.std_epsilon)
    estimator: Estimator = load_plugin("algorithm.advantage", config.advantage)
    return estimator
