"""Compare a method with its baseline on SmolLM2-135M, on three seeds: python tools/experiment.py acpo|rise

It prints a table and writes a plot to docs/figures. Finished runs in runs/experiments are reused, so the same command
continues after an interruption.
"""

import subprocess
import sys
from dataclasses import dataclass
from statistics import fmean

from matplotlib.figure import Figure

from megarl.core.records import Metrics
from megarl.tracking.run_folder import RunFolder
from tools.benchmarks.measure import ROOT

SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Experiment:
    """The methods to compare, and the metrics to plot."""

    arms: dict[str, str]  # Each method's label, and its override of the recipe.
    panels: dict[str, str]  # Each metric's name, and its panel's title.


EXPERIMENTS = {
    "acpo": Experiment(
        {"ACPO": "algorithm.name=acpo", "DAPO": "algorithm.name=dapo"},
        {"eval/accuracy": "Held-out accuracy", "train/pg_clipfrac": "Clipped tokens", "train/entropy": "Entropy"},
    ),
    "rise": Experiment(
        {"RISE": "rise.critique=true", "Zero-RL": "rise.critique=false"},
        {
            "eval/accuracy": "Held-out accuracy",
            "eval/critique/accuracy": "Self-verification",
            "eval/critique/commonest": "Always the commonest rating",
        },
    ),
}


def train(name: str, arm: str, seed: int) -> list[Metrics]:
    """Train one method on one seed, unless that run is finished, and return its metrics."""
    folder = RunFolder(ROOT / "runs" / "experiments" / f"{arm.lower()}-{seed}")
    if not folder.hf.exists():
        settings = [EXPERIMENTS[name].arms[arm], f"run.seed={seed}", f"run.dir={folder.path}", "checkpoint.final=false"]
        command = [sys.executable, "-m", "megarl", "train", f"conf/{name}_cpu.yaml", *settings]
        subprocess.run(command, cwd=ROOT, check=True)
    return folder.metrics.read()


def plot(name: str, runs: dict[str, list[list[Metrics]]]) -> None:
    """Plot each seed's curve and their mean, for each method in `runs`."""
    panels = EXPERIMENTS[name].panels
    figure = Figure(figsize=(3.4 * len(panels), 2.8), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for number, (arm, seeds) in enumerate(runs.items()):
            steps = [line["step"] for line in seeds[0] if metric in line]
            curves = [[line[metric] for line in lines if metric in line] for lines in seeds]
            for curve in curves:
                axes.plot(steps, curve, color=f"C{number}", alpha=0.3, linewidth=1)
            axes.plot(steps, [*map(fmean, zip(*curves, strict=True))], "o-", color=f"C{number}", label=arm)
        axes.set(title=title, xlabel="Step", ylim=(0, 1 if metric.startswith("eval/") else None))
        axes.locator_params(axis="x", integer=True)
    figure.axes[0].legend()
    path = ROOT / "docs" / "figures" / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


def main(name: str) -> None:
    experiment = EXPERIMENTS[name]
    runs = {arm: [train(name, arm, seed) for seed in SEEDS] for arm in experiment.arms}
    plot(name, runs)
    scores = {metric: title for metric, title in experiment.panels.items() if metric.startswith("eval/")}
    print(f"| Method | Score | Before | After | After, by seed |\n{'|---' * 5}|")
    for arm, seeds in runs.items():
        for metric, title in scores.items():
            before, after = ([lines[n][metric] for lines in seeds] for n in (0, -1))
            by_seed = ", ".join(f"{value:.1%}" for value in after)
            print(f"| {arm} | {title} | {fmean(before):.1%} | {fmean(after):.1%} | {by_seed} |")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in EXPERIMENTS:
        raise SystemExit(__doc__)
    main(sys.argv[1])
