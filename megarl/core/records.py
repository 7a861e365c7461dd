"""The records that pass between megarl's packages.

A rollout holds groups, a group holds the episodes of one problem, and an episode holds one row per turn of the policy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from megarl.core.task_state import TaskState

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Messages = list[dict[str, Any]]
Metrics = dict[str, float]


def prompt_text(prompt: str | Messages) -> str:
    """Return a plain prompt as it is, or the contents of a chat's messages joined by newlines."""
    return prompt if isinstance(prompt, str) else "\n".join(str(message.get("content")) for message in prompt)


@dataclass(frozen=True)
class Problem:
    """One record of a data file: a prompt, its reference answer, and the other columns."""

    prompt: str | Messages
    answer: Any
    source: str  # The name of its data set, which held-out metrics are split by.
    extra_info: dict[str, Any] | None = None  # Passed on to the reward.
    is_critique: bool = False  # A label for environments, part of the public API. Only envs/rise sets or reads it.
    answer_field: str | None = None  # The column that the answer came from.
    raw_answer: Any = None  # That column's value as the file has it, which TRL's rewards expect.
    solution: str | None = None  # The row's worked solution, or its chat's closing assistant message.
    # What a reasoning-gym task's scorer needs. It gives the answer away, so it is not in `extra_info`.
    gym_entry: bytes | None = None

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
    """The settings that one response is sampled with."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 samples greedily.
    top_p: float = 1.0
    top_k: int | None = None
    stop_ids: tuple[int, ...] = ()  # A token among these ends the response, and is part of it.
    stop_strings: tuple[str, ...] = ()  # The token that completes one ends the response, and is part of it.


@dataclass(frozen=True)
class Task:
    """A problem as it is drawn for one step or evaluation, with its tokenized prompt and how to sample it."""

    problem: Problem
    prompt_ids: Ints  # [prompt tokens], with any chat template applied.
    index: int  # The prompt's place in its step, from 0. With partial rollouts, in the step that it was drawn for.
    samples: int  # The number of episodes to play.
    sampling: Sampling
    seed: int | None  # None unless the run is deterministic.
    is_training: bool = True  # False for a held-out problem.


@dataclass(frozen=True)
class Row:
    """One call to the sampler: the token ids that it was given and those that it sampled. Only the latter train."""

    prompt_ids: Ints  # [prompt tokens]
    output_ids: Ints  # [output tokens]
    logprobs: Floats | None = None  # [output tokens]: the sampler's, after temperature and before top-p and top-k.
    truncated: bool = False  # The output reached the length limit before any stop token or string.
    versions: Ints | None = None  # [output tokens]: how many steps the weights that sampled each had been trained for.
    # More per-token values by name, such as a teacher's log-probs. Each is a numeric array of [output tokens, ...].
    fields: dict[str, NDArray[Any]] = field(default_factory=dict)
    # With train.routing_replay, the sampler's experts: [tokens of `input_ids`, layers with experts, experts per token].
    routes: Ints | None = None

    @property
    def input_ids(self) -> Ints:
        """The model's input: the prompt and the output, without the last token, which predicts nothing."""
        return np.concatenate([self.prompt_ids, self.output_ids])[:-1]


@dataclass(frozen=True)
class Score:
    """The reward of one episode."""

    reward: float | None  # None: the grader failed, and the episode is left out of its group.
    correct: bool = False  # Counted in the accuracy metrics.
    status: Literal["ok", "timeout", "error"] = "ok"
    error: str = ""  # Why the episode failed, if it did.
    extras: dict[str, float] = field(default_factory=dict)  # Logged as reward/extra/NAME.


@dataclass(frozen=True)
class Episode:
    """One attempt at a problem, which gets one reward."""

    rows: list[Row]  # One for each of the policy's turns.
    score: Score
    text: str = ""  # The response as text, for logs and reports. It is never trained on.
    transcript: Messages | None = None  # A dialogue's messages.
    answer: str | None = None  # Its answer in majority voting. With None, that is the text's last \boxed{}.
    counts: dict[str, int] = field(default_factory=dict)  # Logged as agent/NAME, the mean over episodes.


@dataclass(frozen=True)
class Group:
    """Episodes whose rewards are compared with each other."""

    episodes: list[Episode]
    problem: Problem
    kind: str = ""  # Empty for a problem's primary group. A follow-up group's metrics are logged under its kind.
    about: int | None = None  # For a follow-up group, the index of the primary group's episode that it is about.
    counts: dict[str, int] = field(default_factory=dict)  # Summed over the step, and logged as env/NAME.

    @property
    def scored(self) -> list[Episode]:
        """The episodes that are trained. A failed one gives no rows and is in no statistic."""
        return [episode for episode in self.episodes if episode.score.reward is not None]

    @property
    def rows(self) -> list[Row]:
        """The rows of the scored episodes, in order."""
        return [row for episode in self.scored for row in episode.rows]


@dataclass(frozen=True)
class DataCursor:
    """How far a run has got in its stream of training prompts. Checkpoints store it, so its keys are fixed."""

    issued: int = 0  # Every position below this, from 0, has been drawn.
    pending: tuple[int, ...] = ()  # The drawn positions that have not been trained on yet.
    problems: int | None = None  # The length of an epoch.


@dataclass(frozen=True)
class RolloutIndex:
    """What the ranks need to plan a step, without any tokens. Each array is [rows], in training order."""

    group: Ints
    episode: Ints  # Numbered across the rollout.
    reward: Floats
    input_length: Ints  # The length of `Row.input_ids`.
    output_length: Ints
    tree_position: Ints  # The row's place in an order that puts common prefixes side by side.
    shared: Ints  # How many leading input tokens are known to equal those of the previous row in that order.
    tasks: tuple[str, ...] = ()  # One for each group: the name of its task or, without `tasks`, of its data set.
    terms: dict[str, Floats] = field(default_factory=dict)  # Each of `Score.extras`, or NaN for a row without it.

    def __len__(self) -> int:
        return len(self.group)


@dataclass(frozen=True)
class Rollout:
    """One step's rows. A rank fetches only those that it trains."""

    index: RolloutIndex
    fetch: Callable[[Sequence[int]], list[Row]]  # Returns the rows at these positions of the index.
    has_logprobs: bool = True  # Every row has the sampler's log-probs.
    cursor: DataCursor = DataCursor()  # The data cursor to store once this rollout has been trained on.
    metrics: Metrics = field(default_factory=dict)
    failure: str = ""  # The most common reason why its episodes failed, or "" if none did.
    tasks: "dict[str, TaskState]" = field(default_factory=dict)  # To store with the cursor, if the rows were sampled.


@dataclass(frozen=True)
class TensorSpec:
    """Describes one tensor in a bucket of weights."""

    name: str  # As in a Hugging Face checkpoint.
    shape: tuple[int, ...]
    dtype: str  # The name of a torch dtype, such as "bfloat16".


@dataclass(frozen=True)
class GroupAddress:
    """Where a server joins the process group that weights are broadcast over."""

    name: str
    host: str
    port: int
    size: int  # One trainer rank, and every TP rank of every server.
    backend: str


@dataclass(frozen=True)
class Notice:
    """A message for the user."""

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
    """The metrics of a training step or an evaluation that has just ended."""

    step: int
    steps: int
    metrics: Metrics


Event = Notice | Phase | StepDone
