"""The records that pass between folders. Groups hold episodes, and episodes hold rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Messages = list[dict[str, Any]]
Metrics = dict[str, float]


def prompt_text(prompt: str | Messages) -> str:
    """Return a plain prompt, or all the messages of a chat."""
    return prompt if isinstance(prompt, str) else "\n".join(str(message.get("content")) for message in prompt)


@dataclass(frozen=True)
class Problem:
    """One row of a data file."""

    prompt: str | Messages
    answer: Any
    source: str
    extra_info: dict[str, Any] | None = None
    is_critique: bool = False  # A label for environments, part of the public API. Only envs/rise sets or reads it.
    answer_field: str | None = None  # The column that the answer came from.
    raw_answer: Any = None  # That column's value as the file has it, which TRL's rewards expect.
    solution: str | None = None  # The row's worked solution, or its chat's closing assistant message.

    @property
    def question(self) -> str:
        """A plain prompt, or a chat's first user message."""
        if isinstance(self.prompt, str):
            return self.prompt
        return next((message["content"] for message in self.prompt if message["role"] == "user"), "")


@dataclass(frozen=True)
class ReasoningMarkers:
    """The strings around a model's reasoning. Only what follows the closing one is its answer."""

    opening: str = "<think>"
    closing: str = "</think>"
    is_opened_by_prompt: bool = False  # The prompt ends inside the block, so a response has only the closing marker.

    def after_prompt(self, prompt: str) -> "ReasoningMarkers":
        """Return the markers of a response to this prompt."""
        # Only the very end counts: a prompt that asks for the markers also holds the opening one.
        return replace(self, is_opened_by_prompt=prompt.rstrip().endswith(self.opening.rstrip()))


@dataclass(frozen=True)
class RewardContext:
    """What a reward may need to know besides the problem and the response."""

    prompt: str | Messages | None = None  # With data.template and data.system applied. None: the problem's own.
    reasoning: ReasoningMarkers | None = ReasoningMarkers()  # None: the whole response is the answer.
    num_turns: int = 1  # The policy's turns in the episode.
    response_ids: Ints | None = None


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    stop_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()  # The token that completes one ends the response, and is part of it.


@dataclass(frozen=True)
class Task:
    """A problem, drawn for one step or evaluation."""

    problem: Problem
    prompt_ids: Ints
    index: int  # The prompt's place in its step.
    samples: int
    sampling: Sampling
    seed: int | None
    is_training: bool = True


@dataclass(frozen=True)
class Row:
    """The ids that the sampler saw and the ids that it produced. Only the latter are trained."""

    prompt_ids: Ints
    output_ids: Ints
    logprobs: Floats | None = None  # The sampler's, after temperature and before top-p and top-k.
    truncated: bool = False
    versions: Ints | None = None  # For each output token, the steps that the weights which sampled it had been trained.
    # Further values by name, such as a teacher's log-probs. Each array's first dimension is the output tokens.
    fields: dict[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def input_ids(self) -> Ints:
        """What the model is fed. The last token predicts nothing, so it is left out."""
        return np.concatenate([self.prompt_ids, self.output_ids])[:-1]


@dataclass(frozen=True)
class Score:
    reward: float | None  # None: the grader failed, and the episode is left out of its group.
    correct: bool = False
    status: Literal["ok", "timeout", "error"] = "ok"
    error: str = ""
    extras: dict[str, float] = field(default_factory=dict)  # Logged as reward/extra/NAME.


@dataclass(frozen=True)
class Episode:
    rows: list[Row]
    score: Score
    text: str = ""  # For people to read; never trained.
    transcript: Messages | None = None  # Of a dialogue.
    answer: str | None = None  # What it votes for, where that is not its last box.
    counts: dict[str, int] = field(default_factory=dict)  # Logged as agent/NAME, the mean over episodes.


@dataclass(frozen=True)
class Group:
    """Episodes whose rewards are compared with each other."""

    episodes: list[Episode]
    problem: Problem
    kind: str = ""  # Names the metrics of an environment's further groups.
    about: int | None = None  # The episode of the task's own group that a further group follows from.
    counts: dict[str, int] = field(default_factory=dict)  # Summed over the step, and logged as env/NAME.

    @property
    def scored(self) -> list[Episode]:
        """The episodes that are trained. A failed one gives no rows and is in no statistic."""
        return [episode for episode in self.episodes if episode.score.reward is not None]

    @property
    def rows(self) -> list[Row]:
        return [row for episode in self.scored for row in episode.rows]


@dataclass(frozen=True)
class DataCursor:
    """Progress through the endless stream of training prompts, whose positions count from 0."""

    issued: int = 0  # Every position below this has been handed out.
    pending: tuple[int, ...] = ()  # Those of them that are not trained yet.
    problems: int | None = None  # The length of an epoch.


@dataclass(frozen=True)
class RolloutIndex:
    """All that ranks need to plan a step, without the tokens: one entry a row, in training order."""

    group: Ints
    episode: Ints  # Numbered across the rollout.
    reward: Floats
    input_length: Ints
    output_length: Ints
    tree_position: Ints  # The row's place in an order that puts common prefixes side by side.
    shared: Ints  # Leading input tokens known to equal those of the row before it in that order.

    def __len__(self) -> int:
        return len(self.group)


@dataclass(frozen=True)
class Rollout:
    """One step's rows. A rank fetches only those that it trains."""

    index: RolloutIndex
    fetch: Callable[[Sequence[int]], list[Row]]
    has_logprobs: bool = True
    cursor: DataCursor = DataCursor()  # As it stands once this rollout is trained.
    metrics: Metrics = field(default_factory=dict)
    failure: str = ""  # Why one of its episodes failed, if any did.


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class GroupAddress:
    """Where a server joins the process group that weights are broadcast over."""

    name: str
    host: str
    port: int
    size: int
    backend: str


@dataclass(frozen=True)
class Notice:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Phase:
    """What the run is doing now."""

    name: str
    step: int
    steps: int


@dataclass(frozen=True)
class StepDone:
    step: int
    steps: int
    metrics: Metrics


Event = Notice | Phase | StepDone
