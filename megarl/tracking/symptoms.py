"""Detecting from its metrics that a run is going wrong. The terminal and the report show the warnings."""

from collections.abc import Sequence
from statistics import median

from megarl.core.records import Metrics

_WINDOW = 3  # Medians are taken over this many steps, so that one odd step raises no warning.
_FEW_TOKENS = 16
_TINY_REWARDS = 1e-7  # A tenth of the default algorithm.std_epsilon.


def symptoms(lines: Sequence[Metrics]) -> dict[str, str]:
    """Return a warning for each problem that the latest `lines` of metrics show, keyed by a stable name."""

    def first_and_last(name: str) -> tuple[float, float]:
        """Return a metric's medians over the run's first steps and its latest ones, or zeros if there are too few."""
        ends = [line.get(name) for line in lines[: _WINDOW + 1]], [line.get(name) for line in lines[-_WINDOW:]]
        first, last = ([value for value in end if value is not None] for end in ends)  # Step 0 has only an evaluation.
        return (median(first[:_WINDOW]), median(last)) if first and len(last) == _WINDOW else (0, 0)

    found = {}
    if first_and_last("reward/constant_groups")[1] == 1 and lines[-1].get("reward/failed") != 1:
        found["equal rewards"] = (
            "All rewards in each group are equal, so they give no learning signal. The problems are too hard or too "
            "easy, or the reward finds no answer. Read some samples, and try `megarl grade` on them."
        )
    if 0 < (std := first_and_last("reward/std")[1]) < _TINY_REWARDS:
        found["tiny rewards"] = (
            f"The rewards' standard deviation is only {std:.0e}. Unless algorithm.std_epsilon is smaller still, the "
            "advantages are near 0 and give no learning signal. Scale the rewards up."
        )
    truncated, length, accuracy = (
        first_and_last(name)[1] for name in ("rollout/truncated", "rollout/length", "reward/accuracy")
    )
    is_intended = length <= _FEW_TOKENS and accuracy > 1 - truncated  # Short completions are correct although cut off.
    if truncated > 0.5 and not is_intended:
        found["cut off"] = (
            f"{truncated:.0%} of the responses are cut off at the length limit. If that is not intended, raise "
            "rollout.max_new_tokens, check that a chat model gets its template (data.chat), and look for repetition "
            "in the samples."
        )
    before, now = first_and_last("rollout/logprob_gap")
    if now > max(3 * before, 0.01) and not lines[-1].get("rollout/staleness"):
        found["log-prob gap"] = (
            f"The gap between the sampler's and the trainer's log-probs grew from {before:.1e} to {now:.1e}. Their "
            "precisions or expert routing are drifting apart: set algorithm.correction, or lower optim.lr."
        )
    before, now = first_and_last("train/entropy")
    if now < min(before / 5, 0.1):
        found["entropy"] = (
            f"Entropy fell from {before:.2f} to {now:.2f}, so samples hardly differ. optim.lr is likely too high; "
            "a higher algorithm.clip_high or algorithm.entropy_coef also keeps entropy up."
        )
    if (failed := lines[-1].get("reward/failed") or 0) > 0.1:
        found["failures"] = (
            f"{failed:.0%} of the episodes failed. The reward function raises an exception, or a service is down. See "
            "logs/worker-0.log."
        )
    return found
