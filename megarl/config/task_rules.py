"""The rules of `tasks` as a whole, and of a curriculum."""

from megarl.config.environment_rules import Rule
from megarl.config.row_sources import needs_engines, row_source
from megarl.config.schema import Config
from megarl.config.sections.curriculum import CurriculumConfig
from megarl.config.tasks import task_specs


def mixture_rules(config: Config) -> list[Rule]:
    """Return the rules that no single task's config can be checked for."""
    if not config.tasks:
        return []
    source, specs = row_source(config), task_specs(config)
    return [
        (
            source.reads_data and not source.needs_engines,
            "sft takes no tasks. Give data.train a list of files instead.",
        ),
        (
            config.data.train and all("train" in task.get("data", {}) for task in config.tasks.values()),
            "data.train would not be used, since every task has its own. Make it a task, or set data.train=null.",
        ),
        *(
            (
                source.needs_engines and spec.weight and not spec.config.data.train,
                f"{spec.key('data.train')} is required. For a task that is only evaluated, set {spec.key('weight')}=0.",
            )
            for spec in specs
        ),
        (
            any(spec.config.data.drop_last for spec in specs),
            "data.drop_last cannot be used with tasks, whose epochs end in different steps. Set it to false.",
        ),
    ]


def curriculum_rules(config: Config) -> list[Rule]:
    """Return the rules of one task's curriculum."""
    curriculum, run = config.curriculum, config.run
    is_tuned = (curriculum.patience, curriculum.retry) != (CurriculumConfig().patience, CurriculumConfig().retry)
    return [
        (
            curriculum.skip and curriculum.choose,
            "curriculum.choose decides alone which problems are drawn. Remove it, or set curriculum.skip=[].",
        ),
        (is_tuned and not curriculum.skip, "curriculum.patience and curriculum.retry need curriculum.skip."),
        (
            curriculum.is_set and config.algorithm.is_supervised,
            "sft solves no problems, so it has no curriculum. Remove the curriculum section.",
        ),
        (
            curriculum.is_set and needs_engines(config) and config.data.train and (run.epochs or not run.steps),
            "A curriculum does not draw every problem once an epoch. It needs run.steps, and excludes run.epochs.",
        ),
    ]
