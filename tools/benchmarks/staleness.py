"""Compare the quickstart's learning with and without staleness: python tools/benchmarks/staleness.py [KEY=VALUE ...]"""

import sys
import tempfile
from pathlib import Path

import yaml

from tools.benchmarks.measure import ROOT, train

SEEDS, STALENESSES, STEPS, EVAL_EVERY = (0, 1, 2), (2, 0), 18, 6


def main(overrides: list[str]) -> None:
    """Print each run's held-out accuracy at every evaluation, and its mean reward at every step."""
    config = yaml.safe_load((ROOT / "conf/quickstart.yaml").read_text())
    for staleness in STALENESSES:
        for seed in SEEDS:
            settings = [f"rollout.max_staleness={staleness}", f"run.seed={seed}", f"run.steps={STEPS}"]
            with tempfile.TemporaryDirectory() as scratch:
                lines, _ = train(config, Path(scratch), [*settings, f"eval.every={EVAL_EVERY}", *overrides])
            accuracies = ", ".join(f"{line['eval/accuracy']:.1%}" for line in lines if "eval/accuracy" in line)
            rewards = " ".join(f"{line['reward/mean']:.2f}" for line in lines if "reward/mean" in line)
            print(f"staleness {staleness}, seed {seed}: accuracy {accuracies}; reward {rewards}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
