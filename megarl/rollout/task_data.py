"""One task's data, as the coordinator holds it: the tokenized prompts, their order, and how each is sampled."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from megarl.config.tasks import TaskSpec
from megarl.core.errors import UserError
from megarl.core.records import Notice, Sampling, Task
from megarl.core.seeds import derive_seed
from megarl.core.task_state import TaskState
from megarl.data.chat_template import reasoning_markers
from megarl.data.prompts import PromptSet, load_prompts
from megarl.data.reading.readers import Source, data_sources
from megarl.data.stream import PromptStream
from megarl.envs.preview import Prompted
from megarl.planning.job import Job
from megarl.rollout import data_checks
from megarl.rollout.curriculum import Curriculum
from megarl.rollout.prompt_checks import check_prompts
from megarl.rollout.stop_tokens import StopTokens
from megarl.rollout.tasks import Assignment


class TaskData:
    """Loads a task's training and held-out problems, and turns them into prompts for the workers."""

    def __init__(self, job: Job, spec: TaskSpec, tokenizer: Any, state: TaskState) -> None:
        self._job, self.spec, self.tokenizer = job, spec, tokenizer
        config, rollout, run = spec.config, spec.config.rollout, spec.config.run
        self._stops, reasoning = StopTokens(config, job.model, tokenizer), reasoning_markers(config.reward, tokenizer)
        self._max_prompt_tokens = limit = config.data.max_prompt_tokens or job.model.architecture.context - 1

        def load(sources: list[Source], needs_answers: bool) -> PromptSet:
            prompts = load_prompts(sources, config.data, tokenizer, limit, needs_answers, reasoning)
            _check_vocabulary(prompts, job)
            return prompts

        self.train = load(data_sources("data.train", config.data.train), config.needs_answers)
        self.held_out = load(data_sources("data.eval", config.data.eval), config.grades_by_answers)
        self._evaluated = _evaluated_problems(self.held_out, config.eval.max_problems)
        self._warnings = check_prompts(config, job.model, tokenizer, [self.train, self.held_out])
        self._sampling = Sampling(
            rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k, stop_strings=tuple(rollout.stop)
        )
        self._epochs = run.epochs or (None if run.steps else 1)
        state = state if self.train else TaskState()
        self._data_id = f"{job.inputs.get(spec.key('data.train'))} shuffle={config.data.shuffle}" if spec.name else ""
        if state.data_id not in ("", self._data_id):
            raise UserError(
                "data.train or data.shuffle has changed since the task was last trained. Change it back, or give the "
                "task a new name."
            )
        multiple = rollout.prompts if config.data.drop_last and self.train else 1
        # In a mixture a task repeats, so that the weights hold until the last task has been through its epochs.
        seed, epochs = (derive_seed(run.seed, spec.name), None) if spec.name else (run.seed, self._epochs)
        self._stream = PromptStream(len(self.train) or 1, seed, config.data.shuffle, epochs, state.cursor, multiple)
        self.curriculum = Curriculum(spec, self.train.problems, state)

    @property
    def remaining(self) -> float:
        """The number of training prompts left in its epochs: infinite without any, and negative once it repeats."""
        if not (self.spec.name and self._epochs):
            return self._stream.remaining
        cursor = self._stream.cursor
        return self._epochs * len(self.train) - cursor.issued + len(cursor.pending)

    @property
    def longest_prompt(self) -> int:
        return max(map(len, [*self.train.ids, *self.held_out.ids]), default=0)

    def draw(self, count: int, step: int = 1) -> list[Assignment]:
        """Return the next `count` training prompts, which are meant for `step`."""
        config, stream, curriculum = self.spec.config, self._stream, self.curriculum
        positions = stream.issue(count, lambda position: curriculum.skips(stream.problem_at(position), position))
        is_chosen = positions and config.curriculum.choose
        numbers = curriculum.choose(positions, step) if is_chosen else map(stream.problem_at, positions)
        assignments = []
        for index, (position, number) in enumerate(zip(positions, numbers, strict=True)):
            seed = self._seed("train", position)
            prompt = self._prompt(self.train, number, index, config.rollout.samples, self._sampling, seed)
            assignments.append(Assignment(self.spec.name, prompt, position, number))
        return assignments

    def mark_trained(self, played: Sequence[tuple[Assignment, list[bool]]]) -> TaskState:
        """Record these prompts of the task, each with whether its scored episodes were correct. Return its state."""
        for assignment, correct in played:
            self.curriculum.record(assignment.number, correct)
        cursor = self._stream.mark_trained([each.position for each, _ in played if each.position is not None])
        return TaskState(cursor, self.spec.weight, data_id=self._data_id, history=self.curriculum.history.copy())

    def for_evaluation(self, first_index: int = 0) -> list[Assignment]:
        """Return the held-out prompts. Their seeds never change, so two evaluations differ only by the weights."""
        config, sampling = self.spec.config.eval, self._sampling
        if config.temperature is not None:
            sampling = replace(sampling, temperature=config.temperature)
        if config.top_k is not None:
            sampling = replace(sampling, top_k=config.top_k or None)
        sampling = replace(sampling, top_p=config.top_p or sampling.top_p)
        prompts = [
            self._prompt(self.held_out, number, index, config.samples, sampling, self._seed("eval", number))
            for index, number in enumerate(self._evaluated, first_index)
        ]
        return [Assignment(self.spec.name, replace(prompt, is_training=False)) for prompt in prompts]

    def notices(self, steps: int) -> list[Notice]:
        """Return the number of problems and steps, and warnings about rows that were skipped, dropped or cut."""
        config = self.spec.config
        counts = [f"{len(self.train)} training"] if self.train else []
        if len(self._evaluated) < len(self.held_out):
            counts.append(f"{len(self._evaluated)} of {len(self.held_out)} held-out")
        elif self.held_out:
            counts.append(f"{len(self.held_out)} held-out")
        warnings = list(self._warnings)
        if skipped := [*self.train.skipped, *self.held_out.skipped]:
            warnings.append(f"{len(skipped)} rows were skipped; {skipped[0]}")
        if self.train and config.rollout.samples == 1 and config.algorithm.compares_samples:
            warnings.append("with rollout.samples=1 every advantage is 0, so rewards teach nothing")
        limit, verb = self._max_prompt_tokens, "dropped" if config.data.overlong == "drop" else "cut"
        for name, prompts in (("training", self.train), ("held-out", self.held_out)):
            if prompts.overlong:
                warnings.append(f"{prompts.overlong} {name} prompts are longer than {limit} tokens and were {verb}")
        summary = Notice(f"{' and '.join(counts) or 'no'} problems, {steps} steps")
        return [summary, *(Notice(text, warning=True) for text in warnings)]

    def sample_rows(self) -> list[Prompted]:
        """Return evenly spaced rows of every file, for the checks that need the environment and the reward."""
        return data_checks.sample_rows([self.train, self.held_out])

    def check_files(self) -> list[Notice]:
        """Return warnings about unused fields, ambiguous answers, and held-out problems that are also trained on."""
        config, train, held_out = self.spec.config, self.train, self.held_out
        unused_fields = train.unused_fields | held_out.unused_fields
        return [
            *data_checks.check_files(config, [train.problems, held_out.problems], unused_fields),
            *data_checks.check_overlap(config, train.problems, held_out.problems),
        ]

    def _seed(self, split: str, number: int) -> int | None:
        if not self._job.deterministic:
            return None
        return derive_seed(self.spec.config.run.seed, f"{self.spec.name}/{split}" if self.spec.name else split, number)

    def _prompt(
        self, prompts: PromptSet, number: int, index: int, samples: int, sampling: Sampling, seed: int | None
    ) -> Task:
        problem, ids = prompts.problems[number], prompts.ids[number]
        max_new_tokens = min(sampling.max_new_tokens, self._job.model.architecture.context - len(ids))
        sampling = replace(sampling, max_new_tokens=max_new_tokens, stop_ids=self._stops.for_prompt(problem, ids))
        return Task(problem, ids, index, samples, sampling, seed)


def _evaluated_problems(held_out: PromptSet, limit: int | None) -> list[int]:
    """Divide `eval.max_problems` evenly among the sources. Each gives its first problems, and at least one."""
    if limit is None:
        return list(range(len(held_out)))
    sources: dict[tuple[int, str], list[int]] = {}
    for file, numbers in enumerate(held_out.files):
        for number in numbers:
            sources.setdefault((file, held_out.problems[number].source), []).append(number)
    interleaved = [number for number in chain.from_iterable(zip_longest(*sources.values())) if number is not None]
    return sorted(interleaved[: max(limit, len(sources))])


def _check_vocabulary(prompts: PromptSet, job: Job) -> None:
    """Refuse a token id beyond the embedding table, which would kill an SGLang server."""
    largest, size = max((ids.max() for ids in prompts.ids), default=0), job.model.architecture.vocabulary
    if largest >= size:
        raise UserError(
            f"model.path: the tokenizer gives id {largest}, but vocab_size is {size}. Is it the model's own?"
        )
