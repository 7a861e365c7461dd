"""Measure the speed figures in docs/performance.md: python tools/benchmark.py [PART ...] [--steps N]"""

import argparse
import importlib
import os

# Each part's module in tools/benchmarks, whose `measure_all(steps)` yields the lines to print.
PARTS = {
    "reading": "reading",
    "packing": "packing",
    "cluster": "cluster",
    "saving": "saving",
    "plan": "planning",
    "push": "weight_sync",
    "tools": "tool_calls",
    "endpoint": "endpoint",
    "attention": "attention",
    "trainer": "trainer",
    "qwen3_5": "linear_attention",
    "checkpoints": "checkpoints",
    "asynchrony": "asynchrony",
    "partial": "partial_rollouts",
    "peers": "peers",
    "step": "step",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--steps", type=int, default=2, help="timed steps or repetitions of each measurement")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}. The parts are {', '.join(PARTS)}.")
    os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    for part in arguments.parts or PARTS:
        print(f"\n## {part}\n", flush=True)
        for line in importlib.import_module(f"tools.benchmarks.{PARTS[part]}").measure_all(arguments.steps):
            print(line, flush=True)


if __name__ == "__main__":
    main()
