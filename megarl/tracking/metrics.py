"""metrics.jsonl: one line a step, and what each name in it means."""

import json
import math
import os
from pathlib import Path
from typing import cast

from megarl.core.files import atomic_write
from megarl.core.records import Metrics

METRICS = {
    "reward/mean": "Over the step's scored episodes.",
    "reward/std": "Their deviation.",
    "reward/accuracy": "The share of them that are correct.",
    "reward/constant_groups": "The share of trained groups whose rewards are all equal.",
    "reward/errors": "Episodes that failed: in their grader, for an outage, or without a verdict. None is trained.",
    "reward/failed": "Their share. Above a half in three steps in a row, the run stops.",
    "reward/timeouts": "Episodes whose grader ran out of time. They get `reward.timeout_reward`.",
    "reward/extra/NAME": "The mean of each further number in a reward function's dict.",
    "reward/extra/no_answer": "Built-in rewards: the share of responses with no final answer. Absent means 0.",
    "reward/extra/unparsed_answer": "Likewise, the share whose answer cannot be parsed.",
    "reward/extra/unparsed_gold": "Likewise, the share whose gold answer cannot be parsed.",
    "reward/extra/comparison_error": "Likewise, the share whose comparison with the gold answer raised an error.",
    "reward/extra/no_verdict": "The share of the judge's replies without a clear verdict. Their episodes fail.",
    "rollout/replaced": "Groups that dynamic sampling left out. Reward metrics still count them.",
    "rollout/rows": "Rows in the step.",
    "rollout/length": "Mean tokens in a response.",
    "rollout/truncated": "The share of responses that a length limit cut off.",
    "rollout/logprob_gap": "Mean absolute difference between the sampler's and the trainer's token log-probs.",
    "rollout/staleness": "With `max_staleness`, how many steps a token's sampler was behind, on average,",
    "rollout/max_staleness": "and at most.",
    "rollout/restarts": "How often this process has replaced servers.",
    "correction/weight": "With a correction, the mean importance weight of the computed tokens.",
    "correction/clipped": "The share of them whose weight was truncated or masked.",
    "data/overlong": "Training prompts that were dropped or cut for their length.",
    "train/loss": "The mean over the step's updates.",
    "train/grad_norm": "Before clipping; the mean over the step's updates that were not skipped.",
    "train/lr": "The step's learning rate.",
    "train/updates": "Optimizer steps so far.",
    "train/skipped": "Updates in this step that were skipped for a non-finite gradient.",
    "train/rows": "Rows that had a gradient and were computed.",
    "train/tokens": "Tokens that the updates computed, after sharing and dropping.",
    "train/row_tokens": "Those that they would have computed without sharing.",
    "train/flops": "The policy's arithmetic for the former: a forward and a backward pass, with no recomputation.",
    "train/entropy": "The mean over the computed rows' response tokens.",
    "train/ppo_kl": "The pre-update log-prob less the current one, over the same tokens.",
    "train/pg_clipfrac": "The share of all response tokens that the ratio's clip stopped.",
    "train/pg_clipfrac_lower": "The share of all response tokens that the dual clip stopped.",
    "train/clip_fraction": "The share of computed tokens whose ratio is outside the clip, whatever their advantage.",
    "train/approx_kl": "Half the mean squared log-ratio.",
    "train/kl": "The KL estimate against the reference, where there is one.",
    "train/reward_kl": "With `kl_reward`, the mean over rows of each row's mean old less reference log-prob.",
    "train/binN/count": "ACPO: computed tokens in bin N, which counts from the least likely.",
    "train/binN/deviation": "ACPO: the deviation of its ratios, as a mean over those tokens.",
    "train/binN/width": "ACPO: its clip width, likewise.",
    "train/extra_passes": "ACPO: updates that needed a pass for their statistics. Raise `train.max_tokens`.",
    "train/lopti_low_prob_ratio": "AR-Lopti: the share of computed tokens below the threshold.",
    "critic/loss": "The mean over the critic's updates.",
    "critic/grad_norm": "As the policy's.",
    "critic/skipped": "As the policy's.",
    "critic/value": "The mean predicted value.",
    "critic/vf_clipfrac": "The share of tokens where the clipped value gave the loss.",
    "critique/reward": "RISE: the mean reward of the ratings. Reward and length metrics above cover solutions only.",
    "critique/accuracy": "RISE: the share of ratings that are right.",
    "critique/commonest": "RISE: the accuracy of always giving the commonest right rating.",
    "env/NAME": "An environment's counts. RISE has `shortened`, `unfit` and `unrated`.",
    "agent/turns": "Dialogues: the policy's turns. This and the next six are means over episodes.",
    "agent/calls": "Turns, other than a last possible one, that open a tool call.",
    "agent/valid_calls": "Those that parse, name a tool and fit its schema.",
    "agent/tool_errors": "Calls whose result was an error message.",
    "agent/overflowed": "The share of episodes that the context ended.",
    "agent/rewritten_tokens": "History that the chat template rewrote, and that therefore is not shared.",
    "agent/NAME": "A dialogue's own counts. `unsummarized` is pages given whole, since the summariser failed.",
    "agent/valid_call_rate": "Valid calls over calls.",
    "agent/max_turns": "The most turns in an episode.",
    "time/step": "Wall seconds, without evaluating and saving.",
    "time/rollout": "Of which waiting for generation and rewards,",
    "time/handover": "taking over shared devices,",
    "time/update": "training,",
    "time/push": "and sending the weights to the engines.",
    "time/generating": "How long the busiest engine had requests, since the step before.",
    "time/packing": "The part of `time/update` in which rank 0 planned, fetched and packed.",
    "speed/rollout_tokens": "Response tokens, over `time/step`.",
    "speed/update_tokens": "`train/row_tokens`, over `time/update`.",
    "speed/shared": "The share of them that sharing saved.",
    "speed/tflops": "`train/flops` over `time/update`, in trillions for each rank.",
    "speed/mfu": "That, over a known GPU's published bfloat16 rate, or a CPU rank's measured rate of matrix products.",
    "memory/peak_gib": "The most on any rank: torch's allocations on a GPU in the step, or resident memory so far.",
    "parallel/tp": "Read from Megatron's groups, as are the next four.",
    "parallel/pp": "Pipeline stages.",
    "parallel/cp": "Context-parallel ranks.",
    "parallel/ep": "Expert-parallel ranks.",
    "parallel/dp": "Data-parallel ranks.",
    "eval/accuracy": "The share of held-out responses that are correct, from 0 to 1. Failed ones are left out.",
    "eval/reward": "Their mean reward.",
    "eval/length": "Their mean length.",
    "eval/truncated": "The share of them that were cut off.",
    "eval/source/NAME/accuracy": "For each source, where there are several. NAME may hold slashes.",
    "eval/source/NAME/reward": "Likewise.",
    "eval/critique/accuracy": "RISE: self-verification, the share of its own solutions that the policy rates rightly.",
    "eval/critique/reward": "RISE: those ratings' mean reward.",
    "eval/critique/commonest": "RISE: the score of always giving the commonest right rating.",
    "eval/agent/NAME": "As `agent/NAME`.",
    "eval/errors": "Held-out episodes that failed. If all of them do, the run saves and stops.",
    "eval/timeouts": "Those whose grader ran out of time.",
}


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> list[Metrics]:
        """Every intact line."""
        return self.scan()[0]

    def scan(self) -> tuple[list[Metrics], list[int]]:
        """The intact lines, and the numbers of the damaged ones. A last line that is still unfinished is neither."""
        parsed = {number: _parse(line) for number, line in enumerate(self._whole_lines(), 1) if line.strip()}
        return [line for line in parsed.values() if line], [number for number, line in parsed.items() if not line]

    def line(self, step: int) -> Metrics:
        """The line of `step`, which is the last, or nothing if it was lost."""
        last = _parse(b"".join(self._whole_lines()[-1:]))
        return last if last.get("step") == step else {}

    def append(self, step: int, metrics: Metrics) -> None:
        with self._path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\n"):  # The file was cut short within a line.
                file.write(b"\n")
            file.write(_line({"step": step, **metrics}).encode())
            file.flush()
            os.fsync(file.fileno())  # A checkpoint must never be on the disk before its step's line.

    def extend(self, step: int, metrics: Metrics) -> None:
        """Add to the line of `step`, which is the last or does not exist yet."""
        lines, last = self._whole_lines(), self.line(step)
        with atomic_write(self._path) as file:
            file.writelines(f"{line.decode(errors='replace')}\n" for line in (lines[:-1] if last else lines))
            file.write(_line({"step": step} | last | metrics))

    def rewrite(self, lines: list[Metrics]) -> None:
        with atomic_write(self._path) as file:
            file.writelines(map(_line, lines))

    def _whole_lines(self) -> list[bytes]:
        return self._path.read_bytes().split(b"\n")[:-1] if self._path.is_file() else []


def format_reward(reward: float) -> str:
    """Return a reward with three decimals, or with an exponent where those would hide it or fill the line."""
    return f"{reward:.3e}" if 0 < abs(reward) < 1e-4 or abs(reward) >= 1e6 else f"{reward:.3f}"


def finite(metrics: Metrics) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()}


def _line(metrics: Metrics) -> str:
    return json.dumps(finite(metrics)) + "\n"


def _parse(line: bytes) -> Metrics:
    """Nothing unless the line has a step, and only numbers and nulls."""
    try:
        metrics = json.loads(line)
        return cast(Metrics, finite(metrics)) if type(metrics["step"]) is int else {}
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return {}
