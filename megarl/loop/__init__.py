"""The training loop. Start at `training_loop.py`, which is the algorithm; the other modules wrap it."""

from megarl.loop.run import run_training

__all__ = ["run_training"]
