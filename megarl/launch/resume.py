"""Finding the checkpoint to resume from, and checking that the config is compatible with it."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megarl.checkpoint.manifest import MANIFEST, DamagedCheckpoint, corrupt_file, read_manifest, verify_contents
from megarl.checkpoint.model_folder import ModelFolder, open_model
from megarl.config.show import differences
from megarl.core.errors import UserError
from megarl.core.files import by_step
from megarl.core.records import Event, Notice
from megarl.planning.job import Job, Resume, RunState

_HOW_TO_FIX = "Change it back, or start a new run.dir with model.path set to the checkpoint."
_DATA_ORDER = ("run.seed", "data.shuffle", "data.drop_last")
_RUN_KEYS = {"state", "optimizer_format", "layout", "dtype", "inputs", "config"}
_SLOW_BYTES = 5e9  # Verifying a larger checkpoint takes long enough to be announced.


def with_resume(job: Job, report: Callable[[Event], None]) -> Job:
    """Return the job with its newest intact checkpoint to resume from, or unchanged if the run has no checkpoint.

    The caller must hold the lock on the run's folder. Nothing in the folder is changed.
    """
    damaged = []
    for path in reversed(by_step(job.folder.checkpoints).values()):
        try:
            if (run := read_run(path)) is None:
                raise UserError(f"{path} holds weights only, so it cannot be resumed. Use it as model.path.")
            _refuse_changes(job, run, path)  # First, since verifying a large checkpoint takes minutes.
            folder = _open_verified(job, path, report)
        except DamagedCheckpoint as error:
            damaged.append(error)
            continue
        for skipped in damaged:
            report(Notice(f"skipping a damaged checkpoint: {skipped}", warning=True))
        report(Notice(f"resuming from {path}"))
        for key, (old, new) in differences(run["config"], job.config).items():
            report(Notice(f"  changed {key}: {old} -> {new}"))
        if job.model.path.is_relative_to(job.folder.checkpoints.resolve()):
            text = "model.path does not hold the model that the run began with, so the checkpoint's tokenizer is used"
            report(Notice(text, warning=True))
            job = replace(job, model=folder)
        return replace(job, resume=Resume(folder, RunState.from_json(run["state"]), run["optimizer_format"]))
    if damaged:
        raise UserError(f"No checkpoint is intact. {damaged[0]} To start again, move {job.folder.checkpoints} away.")
    return job


def read_run(checkpoint: Path) -> dict[str, Any] | None:
    """Return the training state in a checkpoint's manifest, or None if the checkpoint holds only weights.

    The state's structure is checked here, because a version 1 manifest has no checksum.
    """
    run = read_manifest(checkpoint)
    try:
        if run is not None and (missing := _RUN_KEYS - run.keys()):
            raise KeyError(*missing)
        if run is not None:
            RunState.from_json(run["state"])
    except (KeyError, TypeError, AttributeError) as error:
        raise corrupt_file(checkpoint / MANIFEST, f"the run's state cannot be read ({error!r})") from error
    return run


def _open_verified(job: Job, path: Path, report: Callable[[Event], None]) -> ModelFolder:
    """Verify a checkpoint's checksums and architecture, and return it as a model folder."""
    if (size := sum(shard.stat().st_size for shard in path.rglob("*.distcp"))) > _SLOW_BYTES:
        report(Notice(f"verifying {path}, {size / 1e9:.0f} GB"))
    edited = verify_contents(path)
    try:
        folder = open_model(path.resolve(), "run.dir", verify=False)
    except UserError as error:
        raise DamagedCheckpoint(str(error)) from error
    if folder.architecture != job.model.architecture:
        if "config.json" in edited:
            raise corrupt_file(path / "config.json", "it no longer describes the run's model")
        raise UserError(f"model.path has a different config.json from {path}. {_HOW_TO_FIX}")
    for name in edited:
        report(Notice(f"{path / name} has changed since it was saved", warning=True))
    return folder


def _refuse_changes(job: Job, run: dict[str, Any], path: Path) -> None:
    """Raise UserError if the job differs from the checkpoint's `run` in a way that resuming cannot honour."""
    step, changed = run["state"]["step"], differences(run["config"], job.config)
    if job.config.run.steps and job.config.run.steps < step:
        raise UserError(f"run.steps={job.config.run.steps}, but {path} is already at step {step}. Raise it.")
    for key in run["inputs"].keys() & job.inputs.keys() & {"model.path", "data.train"}:
        if run["inputs"][key] != job.inputs[key]:
            raise UserError(f"{key} has different contents than when {path} was saved. {_HOW_TO_FIX}")
    for key in _DATA_ORDER:
        if key in changed:
            old, new = changed[key]
            raise UserError(f"{key} was {old} and is {new}, which would reorder the run's data. {_HOW_TO_FIX}")
    if job.config.algorithm.has_critic and "critic" not in run["state"]["progress"]:
        raise UserError(f"algorithm.advantage=gae needs a critic, and {path} has none. {_HOW_TO_FIX}")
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
