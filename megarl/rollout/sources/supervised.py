"""The source of supervised training on chats, or on prompts with responses. It needs neither Ray nor an engine."""

import math
from dataclasses import replace
from typing import Self

from megarl.config.schema import Config
from megarl.core.records import Notice, Rollout
from megarl.data.demonstrations import read_demonstrations
from megarl.data.reading.readers import data_sources
from megarl.data.stream import PromptStream
from megarl.models.architecture import Architecture
from megarl.planning.job import Job
from megarl.rollout.sources.interface import Evaluation, OfflineSource, SourceInfo
from megarl.rollout.sources.ranks import Ranks
from megarl.rollout.supervised_data import SupervisedData

_CHECKED_ROWS = 1000  # Of each file, before the ranks start.


class HeldOut:
    """The demonstrations of `data.eval`, whose loss the trainer computes."""

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self._job, self._ranks = job, ranks

    def open(self) -> list[Notice]:
        """Read and check the data, and return what the user should be told about it."""
        job, ranks = self._job, self._ranks
        self._data = SupervisedData(job.config, job.model, data_sources("data.eval", job.config.data.eval), ranks)
        count = min(job.config.eval.max_problems or len(self._data), len(self._data))
        self._numbers = [number * len(self._data) // count for number in range(count)]  # From every file.
        return [Notice(f"{count} held-out demonstrations"), *self._data.warnings("held-out")]

    def evaluation(self) -> Evaluation:
        return Evaluation({}, "", has_scores=True, rows=self._data.rollout(self._numbers))


class Supervised:
    """Trains on `rollout.prompts` demonstrations of `data.train` at each step."""

    engines = None

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self._job, self._ranks = job, ranks

    @classmethod
    def check_settings(cls, config: Config) -> None:
        for key, value in (("data.train", config.data.train), ("data.eval", config.data.eval)):
            read_demonstrations(data_sources(key, value), config.data, _CHECKED_ROWS)

    @classmethod
    def has_routes(cls, config: Config) -> bool:
        return False

    @classmethod
    def check_rows(cls, config: Config, model: Architecture) -> None:
        """Do nothing. The ranks tokenize all rows together, in `open`."""

    @classmethod
    def for_rank(cls, job: Job, ranks: Ranks) -> Self:
        return cls(job, ranks)

    def open(self) -> SourceInfo:
        job, config, run = self._job, self._job.config, self._job.config.run
        self._train = SupervisedData(config, job.model, data_sources("data.train", config.data.train), self._ranks)
        self._held_out = HeldOut(job, self._ranks) if config.data.eval else None
        epochs, size = run.epochs or (None if run.steps else 1), config.rollout.prompts
        multiple = size if config.data.drop_last else 1
        self._stream = PromptStream(len(self._train), run.seed, config.data.shuffle, epochs, job.state.cursor, multiple)
        by_data = job.state.step + math.ceil(self._stream.remaining / size) if epochs else math.inf
        steps = int(min(run.steps or math.inf, by_data))
        notices = [Notice(f"{len(self._train)} training demonstrations, {steps} steps")]
        notices += self._train.warnings("training") + (self._held_out.open() if self._held_out else [])
        return SourceInfo(steps, notices)

    def next(self, step: int) -> Rollout:
        positions = self._stream.issue(self._job.config.rollout.prompts)
        rollout = self._train.rollout([*map(self._stream.problem_at, positions)])
        return replace(rollout, cursor=self._stream.mark_trained(positions))

    def evaluate(self, step: int) -> Evaluation:
        assert self._held_out
        return self._held_out.evaluation()


SOURCE: type[OfflineSource] = Supervised
