"""The `reward` section of a config."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from megarl.config.sections.setting import setting

RewardName = Literal["math", "math_lenient", "rise", "choice", "exact_match", "f1", "judge", "reasoning_gym", "code"]

# These settings are about the response or the sum of the terms, so a single term cannot have its own.
WHOLE_REWARD_KEYS = (
    "terms", "correct_term", "reasoning_markers", "special_tokens", "overlong_buffer", "overlong_penalty", "truncated",
)  # fmt: skip


@dataclass(frozen=True)
class RewardPart:
    """One of a reward's terms, or the whole of a reward that has none."""

    name: str  # Empty for a whole reward.
    weight: float
    config: "RewardConfig"

    @property
    def key(self) -> str:
        """Where its settings are in the config, for messages."""
        return f"reward.terms.{self.name}" if self.name else "reward"


@dataclass
class RewardConfig:
    """These settings choose how a response is scored. See [Rewards](rewards.md) and [Reward files](reward-files.md)."""

    name: RewardName = setting(
        "math",
        "Score responses with this built-in reward, unless `reward.path` or `reward.terms` is set. `math` gives 1 for "
        "an equal mathematical answer, and `math_lenient` also finds an answer that is not marked as one. `rise` "
        "gives 1 for a right boxed answer, -0.5 for a wrong one and -1 for none. `choice` grades multiple choice, "
        "`exact_match` and `f1` compare words, and `judge` asks another model. `reasoning_gym` asks the scorer of a "
        "reasoning-gym task, as `math` also does for such a task's problems. `code` gives 1 for a program that passes "
        "the problem's tests, and is described in [Code rewards](code-rewards.md).",
    )
    path: str | None = setting(
        None,
        "Score responses with the reward function in this Python file or module. `null` uses the built-in reward of "
        "`reward.name`.",
    )
    function: str = setting("reward_func", "Call the function of this name in `reward.path`.")
    kwargs: dict[str, Any] = setting({}, "Pass these keyword arguments to the function in `reward.path`.")
    terms: dict[str, Any] = setting(
        {},
        "Score responses with the weighted sum of these rewards. Each has a name, a `weight` and this section's own "
        "keys, such as `{format: {path: format.py, weight: 0.1}}`. See [Several terms](rewards.md#several-terms).",
    )
    correct_term: str | None = setting(
        None,
        "Count a response as correct if the term of this name does. `null` asks the term with the largest weight, or "
        "all that share it.",
    )
    answer_form: Literal["auto", "boxed", "hashes", "answer_line"] = setting(
        "auto",
        "Read the final answer from the last box (`boxed`), after `####` (`hashes`) or after `Answer:` "
        "(`answer_line`). `auto` follows the form that the prompt asks for.",
    )
    reasoning_markers: list[str] | Literal["auto", "none"] = setting(
        "auto",
        "Treat the text between these two strings as reasoning, and look for the answer only after it. `auto` takes "
        "the chat template's markers, or else `<think>` and `</think>`. `none` reads the whole response.",
    )
    choice_gold: Literal["auto", "index_from_0", "index_from_1", "text"] = setting(
        "auto",
        "Read the gold answers of `reward.name=choice` as an option's number (`index_from_0`, `index_from_1`) or as "
        "its `text`. `auto` accepts a letter, a label, an index from 0 or a text, and refuses an ambiguous answer.",
    )
    correct_at: float = setting(
        1.0,
        "Count a response as correct in the accuracy metrics if its reward is at least this value, unless the reward "
        "function itself says whether it is.",
    )
    timeout_seconds: float = setting(
        10.0,
        "Stop a reward function that takes more than this many seconds on one response. The response gets "
        "`reward.timeout_reward`.",
        above=0,
    )
    timeout_reward: float | None = setting(
        None,
        "Give this reward to a response whose scoring timed out. `null` gives a wrong answer's reward: -0.5 with "
        "`reward.name=rise`, and otherwise 0.",
    )
    special_tokens: bool = setting(
        False, "Keep special tokens, such as the end-of-sequence token, in the text that is scored."
    )
    overlong_buffer: int | None = setting(
        None,
        "Penalize a training response that reaches into this many last tokens of `rollout.max_new_tokens`, as DAPO's "
        "overlong shaping does. `null` applies no penalty.",
        at_least=1,
    )
    overlong_penalty: float = setting(
        1.0,
        "Subtract this much from the reward of a response of the maximum length. The penalty grows linearly from 0 "
        "across `reward.overlong_buffer`.",
        at_least=0,
    )
    workers: int = setting(2, "Start this many reward processes for each engine.", at_least=1)
    concurrency: int = setting(
        64, "Let an `async def` reward function score this many responses at once in each reward process.", at_least=1
    )
    truncated: Literal["keep", "zero"] = setting(
        "keep",
        "Reward a training response that hit the length limit in this way. `keep` leaves its reward. `zero` caps it "
        "at a wrong answer's reward, and at the lowest reward of a finished response in its group.",
    )
    judge_url: str | None = setting(
        None,
        "Send the requests of `reward.name=judge` to this full chat-completions URL. The variable `JUDGE_URL` also "
        "sets it. With `null` there is no judge.",
    )
    judge_model: str | None = setting(
        None,
        "Name this model in requests to the judge. The variable `JUDGE_MODEL` also sets it. `null` sends the name "
        "`default`.",
    )
    judge_max_tokens: int = setting(
        512, "Let the judge reply with at most this many tokens, including its reasoning.", at_least=1
    )
    judge_options: dict[str, Any] = setting(
        {},
        "Add these fields to the body of each request to the judge. A field that is set to `null` is removed from it.",
    )
    judge_seconds: float = setting(60.0, "Time out a request to the judge after this many seconds.", above=0)
    judge_attempts: int = setting(
        3,
        "Ask the judge up to this many times for one verdict. After that the episode fails, and is left out of its "
        "group.",
        at_least=1,
    )
    judge_backoff_seconds: float = setting(
        1.0,
        "Wait this many seconds before the first retry of a request to the judge. The wait doubles with each retry.",
        at_least=0,
    )
    judge_per_second: float = setting(
        50.0, "Send the judge at most this many requests per second from the whole run.", above=0
    )
    code_seconds: float = setting(
        4.0,
        "Stop a program of `reward.name=code` that takes more than this many seconds on one test. All its tests "
        "together have `reward.timeout_seconds`.",
        above=0,
    )
    code_memory_mb: int = setting(
        1024, "Limit each process of a `code` program to this many MiB of address space.", at_least=64
    )
    code_output_mb: int = setting(
        16, "Limit what a `code` program prints, and each file that it writes, to this many MiB.", at_least=1
    )
    code_disk_mb: int = setting(
        64, "Limit the files of a `code` program to this many MiB in all. They are kept in memory.", at_least=1
    )
    code_processes: int = setting(8, "Limit a `code` program to this many processes and threads at once.", at_least=1)

    @property
    def parts(self) -> list[RewardPart]:
        """The terms, which take the settings that they lack from this section, or else this reward alone."""
        if not self.terms:
            return [RewardPart("", 1.0, self)]
        shared, parts = replace(self, terms={}, correct_term=None), []
        for name, given in self.terms.items():
            own = {key: value for key, value in given.items() if key != "weight"}
            parts.append(RewardPart(name, given.get("weight", 1.0), replace(shared, **own)))
        return parts

    @property
    def deciding_parts(self) -> list[RewardPart]:
        """The parts that must all call a response correct for it to count as correct."""
        parts = self.parts
        if self.correct_term:
            return [part for part in parts if part.name == self.correct_term]
        largest = max(part.weight for part in parts)
        return [part for part in parts if part.weight == largest]

    @property
    def built_in_names(self) -> set[str]:
        """The built-in rewards that score responses."""
        return {part.config.name for part in self.parts if not part.config.path}

    @property
    def has_files(self) -> bool:
        """Whether the user's own code scores responses, alone or in a term."""
        return any(part.config.path for part in self.parts)

    @property
    def needs_answers(self) -> bool:
        """Whether a problem without a gold answer cannot be scored."""
        return bool(self.built_in_names - {"code"})
