"""Measure the quickstart's accuracy, time and memory: python tools/benchmarks/quickstart.py [SEED ...]"""

import sys
import tempfile
from pathlib import Path

from megarl.tracking.metrics import MetricsFile
from tools.benchmarks.measure import GIB, measure, proportional_bytes


def main(seeds: list[str]) -> None:
    print("| Seed | Accuracy before | After | Seconds | Peak GiB |\n|---|---|---|---|---|")
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            settings = ["conf/quickstart.yaml", f"run.seed={seed}", f"run.dir={scratch}/run"]
            run = measure(
                [sys.executable, "-m", "megarl", "train", *settings], Path(scratch, "log"), proportional_bytes
            )
            first, *_, last = MetricsFile(Path(scratch, "run/metrics.jsonl")).read()
        accuracies = f"{first['eval/accuracy']:.1%} | {last['eval/accuracy']:.1%}"
        print(f"| {seed} | {accuracies} | {run.seconds:.0f} | {run.peak_bytes / GIB:.1f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["0", "1", "2"])
