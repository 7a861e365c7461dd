"""Which prompts a step or an evaluation gets, and how they are sampled."""

import math
from dataclasses import replace
from itertools import chain, zip_longest

from megarl.core.errors import UserError
from megarl.core.records import DataCursor, Notice, Sampling, Task
from megarl.core.seeds import derive_seed
from megarl.data.chat_template import reasoning_markers
from megarl.data.prompts import PromptSet, load_prompts
from megarl.data.reading.readers import Source, data_sources
from megarl.data.stream import PromptStream
from megarl.planning.job import Job
from megarl.rollout.prompt_checks import check_prompts
from megarl.rollout.stop_tokens import StopTokens


class Tasks:
    def __init__(self, job: Job) -> None:
        self._job = job
        config, rollout, run = job.config, job.config.rollout, job.config.run
        self.tokenizer = tokenizer = job.model.load_tokenizer()
        self._stops, reasoning = StopTokens(config, job.model, tokenizer), reasoning_markers(config.reward, tokenizer)
        self._limit = config.data.max_prompt_tokens or job.model.architecture.context - 1

        def load(sources: list[Source]) -> PromptSet:
            prompts = load_prompts(sources, config.data, tokenizer, self._limit, not config.reward.path, reasoning)
            _check_vocabulary(prompts, job)
            return prompts

        self.train = load(data_sources("data.train", config.data.train))
        self.held_out = load(data_sources("data.eval", config.data.eval))
        self._evaluated = _evaluated_problems(self.held_out, config.eval.max_problems)
        self._warnings = check_prompts(config, job.model, tokenizer, [self.train, self.held_out])
        self._sampling = Sampling(
            rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k, stop_strings=tuple(rollout.stop)
        )
        epochs = run.epochs or (None if run.steps else 1)
        multiple = rollout.prompts if config.data.drop_last and self.train else 1
        self._stream = PromptStream(
            len(self.train) or 1, run.seed, config.data.shuffle, epochs, job.state.ledger, multiple
        )
        data_steps = math.ceil(self._stream.remaining / rollout.prompts) if epochs else None
        self.steps = min(
            n for n in (run.steps, None if data_steps is None else job.state.step + data_steps) if n is not None
        )

    @property
    def longest_prompt(self) -> int:
        return max(len(ids) for ids in [*self.train.ids, *self.held_out.ids])

    def notices(self) -> list[Notice]:
        sets = {"training": self.train, "held-out": self.held_out}
        counts = [f"{len(self.train)} training"] if self.train else []
        if len(self._evaluated) < len(self.held_out):
            counts.append(f"{len(self._evaluated)} of {len(self.held_out)} held-out")
        elif self.held_out:
            counts.append(f"{len(self.held_out)} held-out")
        verb = "dropped" if self._job.config.data.overlong == "drop" else "cut"
        notices = [Notice(f"{' and '.join(counts)} problems, {self.steps} steps")]
        notices += [Notice(warning, True) for warning in self._warnings]
        if skipped := [*self.train.skipped, *self.held_out.skipped]:
            notices.append(Notice(f"{len(skipped)} rows were skipped; {skipped[0]}", True))
        if self.train and self._job.config.rollout.samples == 1 and self._job.config.algorithm.compares_samples:
            notices.append(Notice("with rollout.samples=1 every advantage is 0, so rewards teach nothing", True))
        return notices + [
            Notice(f"{prompts.overlong} {name} prompts are longer than {self._limit} tokens and were {verb}", True)
            for name, prompts in sets.items()
            if prompts.overlong
        ]

    def for_training(self, count: int) -> tuple[list[Task], list[int]]:
        """The next tasks, and their positions in the stream."""
        rollout = self._job.config.rollout
        positions = self._stream.issue(count)
        return [
            self._task(
                self.train,
                self._stream.problem_at(position),
                index,
                rollout.samples,
                self._sampling,
                ("train", position),
            )
            for index, position in enumerate(positions)
        ], positions

    def settle(self, positions: list[int]) -> DataCursor:
        return self._stream.settle(positions)

    def for_evaluation(self) -> list[Task]:
        """The seeds are the same each time, so that two evaluations differ only by the weights."""
        config = self._job.config.eval
        sampling = (
            self._sampling if config.temperature is None else replace(self._sampling, temperature=config.temperature)
        )
        return [
            self._task(self.held_out, number, index, config.samples, sampling, ("eval", number))
            for index, number in enumerate(self._evaluated)
        ]

    def _task(
        self, prompts: PromptSet, number: int, index: int, samples: int, sampling: Sampling, draw: tuple[str, int]
    ) -> Task:
        ids = prompts.ids[number]
        room = min(sampling.max_new_tokens, self._job.model.architecture.context - len(ids))
        seed = derive_seed(self._job.config.run.seed, *draw) if self._job.deterministic else None
        return Task(
            prompts.problems[number],
            ids,
            index,
            samples,
            replace(sampling, max_new_tokens=room, stop_ids=self._stops.for_prompt(prompts.problems[number], ids)),
            seed,
            draw[0] == "train",
        )


def _evaluated_problems(held_out: PromptSet, limit: int | None) -> list[int]:
    """Share `eval.max_problems` evenly among the sources. Each gives its first problems, and at least one."""
    if limit is None:
        return list(range(len(held_out)))
    sources: dict[tuple[int, str], list[int]] = {}
    for file, numbers in enumerate(held_out.files):
        for number in numbers:
            sources.setdefault((file, held_out.problems[number].source), []).append(number)
    in_turn = [number for number in chain.from_iterable(zip_longest(*sources.values())) if number is not None]
    return sorted(in_turn[: max(limit, len(sources))])


def _check_vocabulary(prompts: PromptSet, job: Job) -> None:
    """An id beyond the embedding would kill an SGLang server."""
    largest, size = max((ids.max() for ids in prompts.ids), default=0), job.model.architecture.vocabulary
    if largest >= size:
        raise UserError(
            f"model.path: the tokenizer gives id {largest}, but vocab_size is {size}. Is it the model's own?"
        )
