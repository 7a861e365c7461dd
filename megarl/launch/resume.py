"""Finding the checkpoint to resume from, and whether the config can go on from it."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megarl.config.show import differences
from megarl.errors import UserError
from megarl.files import by_step
from megarl.job import Job, Resume, RunState
from megarl.models.folder import open_model
from megarl.models.manifest import DamagedCheckpoint, read_manifest
from megarl.records import Event, Notice

_START_ANEW = "Change it back, or start a new run.dir with model.path set to the checkpoint."
_DATA_ORDER = ("run.seed", "data.shuffle", "data.drop_last")


def with_resume(job: Job, report: Callable[[Event], None]) -> Job:
    """Call with the run's folder locked. Changes nothing in it."""
    damaged = []
    for path in reversed(by_step(job.folder.checkpoints).values()):
        try:
            run = read_manifest(path)
        except DamagedCheckpoint as error:
            damaged.append(error)
            continue
        if run is None:
            raise UserError(f"{path} holds weights only, so it cannot be resumed. Use it as model.path.")
        _refuse_changes(job, run, path)
        for error_ in damaged:
            report(Notice(f"skipping a damaged checkpoint: {error_}", warning=True))
        report(Notice(f"resuming from {path}"))
        for key, (old, new) in differences(run["config"], job.config).items():
            report(Notice(f"  changed {key}: {old} -> {new}"))
        state = RunState.from_json(run["state"])
        return replace(job, resume=Resume(open_model(path.resolve(), "run.dir"), state, run["optimizer_format"]))
    if damaged:
        raise UserError(f"No checkpoint is whole. {damaged[0]} To start again, move {job.folder.checkpoints} away.")
    return job


def _refuse_changes(job: Job, run: dict[str, Any], path: Path) -> None:
    step, changed = run["state"]["step"], differences(run["config"], job.config)
    if job.config.run.steps and job.config.run.steps < step:
        raise UserError(f"run.steps={job.config.run.steps}, but {path} is already at step {step}. Raise it.")
    for key in run["inputs"].keys() & job.inputs.keys():
        if run["inputs"][key] != job.inputs[key]:
            raise UserError(f"{key} holds other contents than it did for {path}. {_START_ANEW}")
    if open_model(path.resolve(), "run.dir").architecture != job.model.architecture:
        raise UserError(f"model.path has another config.json than {path}. {_START_ANEW}")
    for key in _DATA_ORDER:
        if key in changed:
            old, new = changed[key]
            raise UserError(f"{key} was {old} and is {new}, which would reorder the run's data. {_START_ANEW}")
    if job.config.algorithm.advantage == "gae" and "critic" not in run["state"]["progress"]:
        raise UserError(f"algorithm.advantage=gae needs a critic, and {path} has none. {_START_ANEW}")
    if run["optimizer_format"] == "fixed_layout":
        now = asdict(job.layout) | {"stage_layers": list(job.layout.stage_layers)}
        wrong = [
            f"parallel.{key}={run['layout'][key]}"
            for key in ("tp", "pp", "ep", "stage_layers")
            if run["layout"][key] != now[key]
        ]
        wrong += [f"model.dtype={run['dtype']}"] if run["dtype"] != job.dtype else []
        if wrong:
            raise UserError(f"{path} has a fixed_layout optimizer, which resumes only with {' '.join(wrong)}.")
