"""One task's environment and reward, as a worker holds them."""

import asyncio
from dataclasses import replace

from megarl.config.plugin_settings import with_declared_defaults
from megarl.config.tasks import TaskSpec
from megarl.core.records import Notice, Task
from megarl.core.tracebacks import errors_attributed_to
from megarl.envs.dialogue import Dialogue
from megarl.envs.environment import Environment, Sampler
from megarl.envs.failures import groups_or_failure
from megarl.envs.preview import Prompted, preview_prompts
from megarl.envs.registry import environment_class, environment_spec
from megarl.planning.job import Job
from megarl.rewards.scorer import make_scorer
from megarl.rollout.data_checks import check_sample, show_prompt
from megarl.rollout.summaries import GroupSummary, summarize_for_evaluation, summarize_for_training

_SETTING = "rollout.environment"  # The key that errors in a user's environment are reported under.


class TaskRunner:
    """Plays and scores the episodes of one task. Call `load` first."""

    def __init__(self, job: Job, spec: TaskSpec) -> None:
        self._model, self.spec, self._config = job.model, spec, spec.config
        self._scorer = make_scorer(spec.config.reward, len(job.placement.servers))
        self._environment: Environment | None = None

    @property
    def environment(self) -> Environment:
        assert self._environment, "load() has not run"
        return self._environment

    @property
    def needs_text(self) -> bool:
        """Whether the engine needs a tokenizer for this task, to find stop strings."""
        return self.environment.has_turns or bool(self._config.rollout.stop)

    async def load(self, check_environment: bool) -> None:
        """Load the reward and the environment. `check_environment` also runs the environment's start-up check."""
        reward_loading = asyncio.ensure_future(self._scorer.check())
        await asyncio.sleep(0)  # Let the reward's subprocesses start, so that they load while the tokenizer does.
        config, model = self._config, self._model
        with errors_attributed_to(_SETTING):
            kind = environment_class(config.rollout.environment)
            config = replace(config, algorithm=with_declared_defaults(config.algorithm, kind))
            self._environment = kind(config, model.load_tokenizer(), self._scorer, model.architecture.context)
        await reward_loading
        if check_environment:
            with errors_attributed_to(_SETTING):
                await self._environment.check()

    async def check_rows(self, rows: list[Prompted]) -> list[Notice]:
        """Return the first row's prompt as the model sees it, and warnings about any of the rows."""
        config, environment = self._config, self.environment
        dialogue = environment if isinstance(environment, Dialogue) else None
        with errors_attributed_to(_SETTING):
            previews = preview_prompts(config, environment.tokenizer, rows, dialogue)
        shown = Notice(f"the first prompt, as the agent gets it:\n{previews[0].context.prompt}")
        if environment_spec(config).shows_first_prompt:
            shown = show_prompt(environment.tokenizer, previews[0])
        return [shown, *await check_sample(config, previews, self._scorer)]

    async def run(self, prompt: Task, sampler: Sampler) -> list[GroupSummary]:
        """Play a prompt's episodes, put its groups in the object store, and return their summaries."""
        with errors_attributed_to(_SETTING):
            groups = await groups_or_failure(self.environment.run(prompt, sampler), prompt)
            if prompt.is_training:
                return [summarize_for_training(group, self._config, self.spec.name) for group in groups]
            return [summarize_for_evaluation(group, self.spec.name) for group in groups]

    async def close(self) -> None:
        if self._environment:
            await self._environment.close()
        await self._scorer.close()
