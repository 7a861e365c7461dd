"""The whole config. Its sections are defined in `sections/`, and are imported from here."""

from dataclasses import dataclass, field
from typing import Any

from megarl.config.methods import ADVANTAGES, OBJECTIVES, Needs
from megarl.config.sections.agent import RESEARCH_TOOLS, AgentConfig, ToolsConfig
from megarl.config.sections.algorithm import (
    Aggregation,
    AlgorithmConfig,
    Correction,
    CriticConfig,
    KlEstimator,
    ReferenceConfig,
    RiseConfig,
    StdKind,
    TeacherConfig,
)
from megarl.config.sections.curriculum import CurriculumConfig
from megarl.config.sections.data import DataConfig
from megarl.config.sections.model import Fp8Config, LoraConfig, ModelConfig
from megarl.config.sections.reward import RewardConfig
from megarl.config.sections.rollout import RolloutConfig
from megarl.config.sections.run import (
    CheckpointConfig,
    ClusterConfig,
    EvalConfig,
    OptimizerFormat,
    RunConfig,
    TrackingConfig,
)
from megarl.config.sections.training import OptimConfig, ParallelConfig, TrainConfig

__all__ = [
    "PLUGIN_SETTINGS", "RESEARCH_TOOLS", "AgentConfig", "Aggregation", "AlgorithmConfig", "CheckpointConfig",
    "ClusterConfig", "Config", "Correction", "CriticConfig", "DataConfig", "EvalConfig", "Fp8Config", "KlEstimator",
    "LoraConfig", "ModelConfig", "OptimConfig", "OptimizerFormat", "ParallelConfig", "RewardConfig", "RiseConfig",
    "RolloutConfig", "RunConfig", "StdKind", "TeacherConfig", "ToolsConfig", "TrackingConfig", "TrainConfig",
]  # fmt: skip

# These settings take a built-in name, or the user's code as `file.py:name` or `package.module:name`.
PLUGIN_SETTINGS = {
    "algorithm.objective": tuple(OBJECTIVES),
    "algorithm.advantage": tuple(ADVANTAGES),
    "rollout.environment": ("single_turn", "rise", "agent", "external"),  # As in `envs.registry.BUILT_IN`.
    "agent.tools": RESEARCH_TOOLS,
    "agent.function": (),
    "curriculum.choose": (),
}


@dataclass
class Config:
    """Every setting of a run. `load_config` builds and checks one."""

    model: ModelConfig = field(default_factory=ModelConfig)
    fp8: Fp8Config = field(default_factory=Fp8Config)
    data: DataConfig = field(default_factory=DataConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    rise: RiseConfig = field(default_factory=RiseConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    tools: ToolsConfig = field(default_factory=ToolsConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    run: RunConfig = field(default_factory=RunConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig)
    # By name, each task's `weight` and the keys in which it differs from the sections above. See `config.tasks`.
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)

    loaded_method = ""  # No setting: the `algorithm.name` whose defaults `load_config` applied.

    @property
    def needs_answers(self) -> bool:
        """Whether a training problem is of no use without a gold answer."""
        return self.algorithm.uses_rewards and self.grades_by_answers

    @property
    def grades_by_answers(self) -> bool:
        """Whether an episode cannot be scored without a gold answer. An agent's function may return its own reward."""
        return self.reward.needs_answers and not self.agent.function

    @property
    def correction(self) -> Correction:
        """The importance correction in effect, with `auto` resolved."""
        if self.algorithm.correction != "auto":
            return self.algorithm.correction
        differs = self.rollout.max_staleness or self.fp8.rollout or self.fp8.recipe
        has_own_ratio = self.algorithm.old_logprobs == "trainer" and not self.algorithm.is_supervised
        return "token_truncate" if differs and has_own_ratio else "none"

    def needs(self, objective: Needs | None = None) -> Needs:
        """Return all that the objective, the advantage estimator and the loss settings need from the trainer.

        Pass `Objective.needs` once the objective is loaded. Without it, a plug-in is taken to need the defaults.
        """
        algorithm = self.algorithm
        if objective is None:
            objective = OBJECTIVES[algorithm.objective].needs if algorithm.objective in OBJECTIVES else Needs()
        needs = objective | Needs(
            old_logprobs=bool(algorithm.kl_reward) or self.correction != "none" or self.teacher.is_set,
            entropy_gradient=bool(algorithm.entropy_coef),
            reference=algorithm.has_reference,
            all_rows=bool(algorithm.entropy_coef or algorithm.kl_coef) or algorithm.has_critic or self.teacher.is_set,
        )
        return needs | ADVANTAGES[algorithm.advantage].needs if algorithm.advantage in ADVANTAGES else needs
