"""Made-up lines of metrics.jsonl."""

HEALTHY = {
    "reward/mean": 0.5, "reward/constant_groups": 0.3, "reward/failed": 0, "rollout/truncated": 0.1, "time/step": 2,
    "rollout/logprob_gap": 0.008, "train/entropy": 0.6, "train/bin0/width": 0.3, "critique/accuracy": 0.4,
    "rollout/length": 200, "reward/accuracy": 0.5, "reward/std": 0.5,
}  # fmt: skip


def steps(changes, count=9):
    """Return a run's lines: an evaluation, five healthy steps, and then steps with `changes`."""
    return [{"step": 0, "eval/accuracy": 0.1}] + [
        HEALTHY | {"step": n} | (changes if n > 5 else {}) for n in range(1, count)
    ]
