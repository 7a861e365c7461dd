"""Sending each step's metrics to TensorBoard and Weights & Biases."""

import importlib.util
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from megarl.config.schema import Config
from megarl.config.show import public_tree
from megarl.core.errors import UserError
from megarl.core.records import Metrics

Log = Callable[[int, Metrics], None]  # Sends a step's number and its metrics to one tracker.


def check_installed(config: Config) -> None:
    """Raise UserError if `tracking.loggers` names a tracker that is not installed."""
    for name in config.tracking.loggers:
        if name != "console" and importlib.util.find_spec(name) is None:
            raise UserError(f"tracking.loggers: {name} is not installed. Run `make install-trackers`.")


@contextmanager
def trackers(config: Config, folder: Path, resumed_step: int | None) -> Iterator[list[Log]]:
    """Open the trackers in `tracking.loggers`, and yield a logging function for each.

    `resumed_step` is the step of the checkpoint that the run resumes from, or None for a new run.
    """
    with ExitStack() as stack:
        kinds = {"tensorboard": _tensorboard, "wandb": _wandb}
        chosen = [kind for name, kind in kinds.items() if name in config.tracking.loggers]
        yield [stack.enter_context(kind(config, folder, resumed_step)) for kind in chosen]


@contextmanager
def _tensorboard(config: Config, folder: Path, resumed_step: int | None) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    # TensorBoard hides what earlier files hold from `purge_step` on, so each step shows once.
    with SummaryWriter(folder / "tensorboard", purge_step=0 if resumed_step is None else resumed_step + 1) as writer:

        def log(step: int, metrics: Metrics) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log


@contextmanager
def _wandb(config: Config, folder: Path, resumed_step: int | None) -> Iterator[Log]:
    import wandb

    tracking, id_file = config.tracking, folder / "wandb-id.txt"
    if resumed_step is None or not id_file.exists():
        id_file.write_text(secrets.token_hex(8))
    sys.argv = sys.argv[:1]  # W&B records the command line, and an override can hold a secret.
    try:
        run = wandb.init(
            id=id_file.read_text(),
            resume="allow",
            project=tracking.project,
            entity=tracking.entity,
            name=tracking.name or folder.resolve().name,
            tags=tracking.tags,
            config=public_tree(config),
            dir=folder,
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise UserError(f"tracking.loggers: W&B does not start: {error} Log in, or set WANDB_MODE=offline.") from error
    with run:
        run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as a resumed run's does.
        yield lambda step, metrics: run.log({"step": step, **metrics})
