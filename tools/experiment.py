"""Compare a method with its baseline on SmolLM2-135M, on three seeds: python tools/experiment.py acpo|checks|rise

It prints a table and writes a plot to docs/figures. Finished runs in runs/experiments are reused, so the same command
continues after an interruption.
"""

import json
import subprocess
import sys
from dataclasses import dataclass
from statistics import fmean

from matplotlib.figure import Figure

from megarl.core.records import Metrics
from megarl.tracking.run_folder import RunFolder
from tools.benchmarks.measure import ROOT

SEEDS = (0, 1, 2)
RUNS = ROOT / "runs" / "experiments"
TEST_SAMPLES = 8
TEST_SCORES = {
    "balanced-verification": "Balanced accuracy of the ratings",
    f"mean@{TEST_SAMPLES}": "Accuracy",
    f"majority@{TEST_SAMPLES}": "Majority vote",
    f"weighted@{TEST_SAMPLES}": "Weighted vote",
}


@dataclass(frozen=True)
class Experiment:
    """The methods to compare, and the metrics to plot."""

    recipe: str
    arms: dict[str, str]  # Each method's label, and its overrides of the recipe.
    panels: dict[str, str]  # Each metric's name, and its panel's title.
    warm_start: str | None = None  # A recipe whose one model every run starts from.
    test_data: str | None = None  # Problems that only the finished models see.


EXPERIMENTS = {
    "acpo": Experiment(
        "acpo_cpu",
        {"ACPO": "algorithm.name=acpo", "DAPO": "algorithm.name=dapo"},
        {"eval/accuracy": "Held-out accuracy", "train/pg_clipfrac": "Clipped tokens", "train/entropy": "Entropy"},
    ),
    "checks": Experiment(
        "rise_checks_cpu",
        {
            "RISE, GRPO": "rise.critique=true",
            "Zero-RL, GRPO": "rise.critique=false",
            "RISE, PPO": "rise.critique=true algorithm.advantage=gae",
            "Zero-RL, PPO": "rise.critique=false algorithm.advantage=gae",
        },
        {"reward/accuracy": "Accuracy of the solutions", "critique/balanced_accuracy": "Balanced accuracy of ratings"},
        warm_start="sft_checks_cpu",
        test_data="examples/data/differences_test.jsonl",
    ),
    "rise": Experiment(
        "rise_cpu",
        {"RISE": "rise.critique=true", "Zero-RL": "rise.critique=false"},
        {
            "eval/accuracy": "Held-out accuracy",
            "eval/critique/accuracy": "Self-verification",
            "eval/critique/commonest": "Always the commonest rating",
        },
    ),
}


def megarl(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "megarl", *arguments], cwd=ROOT, check=True)


def trained(recipe: str, name: str, *settings: str) -> RunFolder:
    """Train a recipe in the folder `name`, unless that run is finished."""
    folder = RunFolder(RUNS / name)
    if not folder.hf.exists():
        megarl("train", recipe, *settings, f"run.dir={folder.path}", "checkpoint.final=false")
    return folder


def train(experiment: Experiment, arm: str, seed: int) -> RunFolder:
    """Train one method on one seed."""
    settings = [*experiment.arms[arm].split(), f"run.seed={seed}"]
    if experiment.warm_start:
        settings.append(f"model.path={trained(experiment.warm_start, experiment.warm_start).hf}")
    return trained(experiment.recipe, f"{arm.lower().replace(', ', '-')}-{seed}", *settings)


def test_scores(experiment: Experiment, run: RunFolder) -> dict[str, float]:
    """Score a finished run's model on the test problems, unless that is done."""
    folder = run.path / "test"  # Not the run's own, which may hold evaluations on other problems.
    if not any(folder.glob("eval/*/results.json")):
        settings = f"data.eval={experiment.test_data}", f"eval.samples={TEST_SAMPLES}"
        megarl("eval", experiment.recipe, *settings, f"model.path={run.hf}", f"run.dir={folder}")
    (benchmark,) = json.loads(max(folder.glob("eval/*/results.json")).read_text())["benchmarks"].values()
    return {name: score["value"] for name, score in benchmark["scores"].items()}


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
        axes.set(title=title, xlabel="Step", ylim=(0, None if metric.startswith("train/") else 1))
        axes.locator_params(axis="x", integer=True)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(runs))
    path = ROOT / "docs" / "figures" / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


def print_test_scores(experiment: Experiment, runs: dict[str, list[RunFolder]]) -> None:
    """Print each method's mean scores on the test problems, with each seed's."""
    scores = {arm: [test_scores(experiment, run) for run in seeds] for arm, seeds in runs.items()}
    print(f"| Method | {' | '.join(TEST_SCORES.values())} |\n{'|---' * (1 + len(TEST_SCORES))}|")
    for arm, seeds in scores.items():
        columns = ([100 * each[name] for each in seeds] for name in TEST_SCORES)
        cells = (f"{fmean(values):.1f}% ({', '.join(f'{value:.1f}' for value in values)})" for values in columns)
        print(f"| {arm} | {' | '.join(cells)} |")


def print_held_out_scores(experiment: Experiment, runs: dict[str, list[list[Metrics]]]) -> None:
    """Print each method's held-out scores before and after training."""
    scores = {metric: title for metric, title in experiment.panels.items() if metric.startswith("eval/")}
    print(f"| Method | Score | Before | After | After, by seed |\n{'|---' * 5}|")
    for arm, seeds in runs.items():
        for metric, title in scores.items():
            before, after = ([lines[n][metric] for lines in seeds] for n in (0, -1))
            by_seed = ", ".join(f"{value:.1%}" for value in after)
            print(f"| {arm} | {title} | {fmean(before):.1%} | {fmean(after):.1%} | {by_seed} |")


def main(name: str) -> None:
    experiment = EXPERIMENTS[name]
    runs = {arm: [train(experiment, arm, seed) for seed in SEEDS] for arm in experiment.arms}
    metrics = {arm: [run.metrics.read() for run in seeds] for arm, seeds in runs.items()}
    plot(name, metrics)
    if experiment.test_data:
        print_test_scores(experiment, runs)
    else:
        print_held_out_scores(experiment, metrics)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in EXPERIMENTS:
        raise SystemExit(__doc__)
    main(sys.argv[1])
