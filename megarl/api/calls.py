"""`megarl.train` and `megarl.evaluate`.

Each call runs in a process of its own. Ray and torch's process groups cannot start twice in one, a run takes over the
signals and the output, and a notebook already has an event loop.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from megarl.config.load import check_training_data, checked_for_evaluation
from megarl.config.mistakes import Mistakes
from megarl.config.rules import check_rules
from megarl.config.schema import Config
from megarl.config.values import SECTIONS, build_config, known_keys, unknown_key
from megarl.core.errors import MegarlError, RunError, UserError
from megarl.core.files import user_path
from megarl.core.records import Metrics
from megarl.core.system.stop import STOP_SIGNALS
from megarl.tracking.run_folder import RunFolder


@dataclass(frozen=True)
class TrainingResult:
    """A finished run.

    Attributes:
        dir: The run's folder. The trained model is in `dir / "hf"`.
        metrics: The lines of its metrics.jsonl, one dict for each step.
    """

    dir: Path
    metrics: list[Metrics] = field(repr=False)


def train(config: Config) -> TrainingResult:
    """Train or resume as `megarl train` does, with a config from `load_config`.

    Raises UserError for a wrong setting or file, RunError if the run fails, and Preempted after a signal.
    """
    config = _checked_copy(config)
    check_rules(config)
    check_training_data(config)
    _run_in_new_process("train", config)
    folder = RunFolder(user_path(config.run.dir).resolve())
    return TrainingResult(folder.path, folder.metrics.read())


def evaluate(config: Config) -> dict[str, Any]:
    """Score `model.path` on `data.eval` as `megarl eval` does, and return what its results.json holds."""
    results: dict[str, Any] = _run_in_new_process("evaluate", checked_for_evaluation(_checked_copy(config)))
    return results


def _checked_copy(config: Config) -> Config:
    """Return a copy with every value checked again, since the caller may have changed the config after loading it."""
    if not isinstance(config, Config):
        raise UserError(f"The config must be what megarl.load_config returns, not a {type(config).__name__}.")
    sections = {name: section for name, section in vars(config).items() if name not in ("loaded_method", "tasks")}
    for name, section in sections.items():
        if name not in SECTIONS or not isinstance(section, SECTIONS[name]):
            raise unknown_key(name)
    if config.loaded_method not in ("", method := config.algorithm.name):
        raise UserError(
            f"algorithm.name was changed to {method} after loading, so the other settings are still those of "
            f'{config.loaded_method}. Use load_config(path, ["algorithm.name={method}"]).'
        )
    tree = {name: vars(section) for name, section in sections.items()} | {"tasks": config.tasks}
    mistakes = Mistakes()
    checked = build_config(known_keys(_plain(tree), mistakes), mistakes)
    mistakes.raise_any()
    return checked


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _run_in_new_process(command: str, config: Config) -> Any:
    """Run a command, copy its output to `sys.stdout`, and return its result or raise its error."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)}
    with tempfile.TemporaryDirectory(prefix="megarl-") as scratch:
        request, outcome = Path(scratch, "request"), Path(scratch, "outcome")
        request.write_bytes(pickle.dumps((command, config)))
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "megarl.api.process", request, outcome],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # Signals reach it once, through this process.
        )
        with process, _passing_signals_to(process):
            try:
                _relay(process)
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
                _relay(process)
                raise
        if not outcome.exists():
            raise RunError(f"The run's process ended with status {process.returncode}. Its output says why.")
        result = pickle.loads(outcome.read_bytes())
    if isinstance(result, MegarlError):
        raise result
    return result


def _relay(process: "subprocess.Popen[str]") -> None:
    for line in process.stdout or ():
        print(line, end="", flush=True)


@contextmanager
def _passing_signals_to(process: "subprocess.Popen[str]") -> Iterator[None]:
    """Pass on a scheduler's warning within the block, so that the run saves a checkpoint."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: process.send_signal(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
