"""Signs that a run is going wrong, each with its likely cause."""

from collections.abc import Sequence
from statistics import median

from megarl.core.records import Metrics

_WINDOW = 3  # Steps, so that a single odd one says nothing.
_FEW_TOKENS = 16
_TINY_REWARDS = 1e-7  # A tenth of the default algorithm.std_epsilon.


def symptoms(lines: Sequence[Metrics]) -> dict[str, str]:
    """Those that the last of `lines` show, by a name that stays the same while their figures change."""

    def first_and_last(name: str) -> tuple[float, float]:
        ends = [line.get(name) for line in lines[: _WINDOW + 1]], [line.get(name) for line in lines[-_WINDOW:]]
        first, last = ([value for value in end if value is not None] for end in ends)  # Step 0 has only an evaluation.
        return (median(first[:_WINDOW]), median(last)) if first and len(last) == _WINDOW else (0, 0)

    found = {}
    if first_and_last("reward/constant_groups")[1] == 1 and lines[-1].get("reward/failed") != 1:
        found["equal rewards"] = (
            "All rewards in each group are equal, so they teach nothing. The problems are too hard or too easy, or the "
            "reward finds no answer: read some samples, and try `megarl grade` on them."
        )
    if 0 < (std := first_and_last("reward/std")[1]) < _TINY_REWARDS:
        found["tiny rewards"] = (
            f"The rewards' standard deviation is only {std:.0e}. Unless algorithm.std_epsilon is smaller still, the "
            "advantages are near 0 and teach nothing. Scale the rewards up."
        )
    share, length, right = (first_and_last(n)[1] for n in ("rollout/truncated", "rollout/length", "reward/accuracy"))
    is_meant = length <= _FEW_TOKENS and right > 1 - share  # A short completion that is right although it is cut.
    if share > 0.5 and not is_meant:
        found["cut off"] = (
            f"{share:.0%} of the responses are cut off. Unless that is meant, rollout.max_new_tokens is too low, or a "
            "chat model gets plain prompts (data.chat), or the policy has learned to repeat itself."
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
            "algorithm.clip_high and algorithm.entropy_coef also hold it up."
        )
    if (share := lines[-1].get("reward/failed") or 0) > 0.1:
        found["failures"] = (
            f"{share:.0%} of the episodes failed. The reward function raises, or a service is down: see "
            "logs/worker-0.log."
        )
    return found
