"""A run's terminal output: a line for each step, and a progress bar if the output is a terminal."""

import time
from datetime import timedelta
from typing import Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from megarl.core.printable import printable
from megarl.core.records import Event, Metrics, Notice, Phase, StepDone
from megarl.tracking.metrics import format_reward

_STEP_FORMATS = {
    "critique/accuracy": "critique accuracy {:.0%}",
    "agent/turns": "turns {:.1f}",
    "agent/valid_call_rate": "valid calls {:.0%}",
    "train/teacher_kl": "teacher KL {:.3f}",
    "rollout/length": "length {:.0f}",
    "train/entropy": "entropy {:.2f}",
    "train/grad_norm": "grad {:.3g}",
    "rollout/logprob_gap": "gap {:.0e}",
    "time/step": "{:.1f} s",
}
_EVALUATION_FORMATS = {
    "eval/accuracy": "accuracy {:.1%}",
    "eval/loss": "loss {:.3f}",
    "eval/critique/accuracy": "critique accuracy {:.1%}",
    "eval/agent/valid_call_rate": "valid calls {:.1%}",
}
_PROBLEM_COUNTS = {
    "reward/errors": "failed episodes",
    "reward/timeouts": "reward time-outs",
    "train/skipped": "non-finite gradients",
    "critic/skipped": "non-finite gradients in the critic",
    "env/unrated": "solutions whose reward is not in rise.ratings",
    "env/unfit": "solutions whose rating prompt cannot fit",
    "eval/errors": "failed episodes in evaluation",
    "eval/timeouts": "reward time-outs in evaluation",
}


class Terminal:
    """Prints the loop's events to `file`. The progress bar runs while it is used as a context manager."""

    def __init__(self, file: TextIO) -> None:
        self._console = Console(file=file, highlight=False, markup=False, emoji=False, soft_wrap=True)
        columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
        self._progress = Progress(
            *columns,
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._bar = self._progress.add_task("starting", total=None)
        self._first: tuple[int, float] | None = None  # The steps done and the time, at this process's first step.

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def show(self, event: Event) -> None:
        """Print a notice or a finished step, or move the progress bar to a new phase."""
        match event:
            case Notice(text, warning):
                line = printable(f"warning: {text}" if warning else text)
                self._console.print(line, style="yellow" if warning else None)
            case Phase(name, done, steps):
                self._progress.update(self._bar, description=f"{name:<10}", completed=done, total=steps)
                if name == "rollout" and self._first is None:
                    self._first = done, time.monotonic()
            case StepDone(step, steps, metrics):
                self._show_step(step, steps, metrics)

    def _show_step(self, step: int, steps: int, metrics: Metrics) -> None:
        """Print a step's line, its evaluation's line, and a warning about any failures that it counted."""
        label = f"step {step:>{len(str(steps))}}/{steps}"
        figures = [f"reward {format_reward(metrics['reward/mean'])}"] if "reward/mean" in metrics else []
        if not figures and "train/loss" in metrics:  # Supervised data has no rewards.
            figures.append(f"loss {metrics['train/loss']:.3f}")
        figures += [text.format(metrics[name]) for name, text in _STEP_FORMATS.items() if name in metrics]
        if figures and self._first and step < steps:
            done, since = self._first
            left = (time.monotonic() - since) / (step - done) * (steps - step)
            figures.append(f"{timedelta(seconds=round(left))} left")
        if figures:
            self._console.print("  ".join([label, *figures]))
        if scores := [text.format(metrics[name]) for name, text in _EVALUATION_FORMATS.items() if name in metrics]:
            self._console.print(f"{label}  held-out {', '.join(scores)}", style="bold")
        problems = [f"{metrics[name]:.0f} {text}" for name, text in _PROBLEM_COUNTS.items() if metrics.get(name)]
        if problems:
            self.show(Notice(f"step {step}: {', '.join(problems)}", warning=True))
