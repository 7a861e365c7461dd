"""Finding the checkpoint to resume from, and checking that the config is compatible with it."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megarl.checkpoint.manifest import MANIFEST, DamagedCheckpoint, corrupt_file, read_manifest, verify_contents
from megarl.checkpoint.model_folder import BASE_MODEL, ModelFolder, open_without_base
from megarl.checkpoint.pass_rates import with_pass_rates
from megarl.config.schema import Config, LoraConfig
from megarl.config.show import differences
from megarl.config.tasks import task_specs
from megarl.core.errors import UserError, missing_path
from megarl.core.files import by_step, user_path
from megarl.core.records import DataCursor, Event, Notice
from megarl.planning.job import Job, Resume, RunState
from megarl.tracking.run_folder import RunFolder

_HOW_TO_FIX = "Change it back, or start a new run.dir with model.path set to the checkpoint."
_HOW_TO_FIX_DATA = f"{_HOW_TO_FIX} To keep Adam's state, use run.branch_from with run.branch_keeps_data=false."
_DATA_ORDER = ("run.seed", "data.shuffle", "data.drop_last")
_RUN_KEYS = {"state", "optimizer_format", "layout", "dtype", "inputs", "config"}
_SLOW_BYTES = 5e9  # Verifying a larger checkpoint takes long enough to be announced.


def with_resume(job: Job, report: Callable[[Event], None]) -> Job:
    """Return the job with its newest intact checkpoint to resume from, or unchanged if the run has no checkpoint.

    Until it has one, it takes `run.branch_from`. The caller must hold the lock on the run's folder, in which
    nothing is changed.
    """
    damaged, own = [], list(by_step(job.folder.checkpoints).values())
    keeps_data = bool(own) or job.config.run.branch_keeps_data
    for path in reversed(own or branch_point(job.config, job.folder)):
        try:
            if (run := read_run(path)) is None:
                raise UserError(f"{path} holds weights only, so it cannot be resumed. Use it as model.path.")
            _refuse_changes(job, run, path, keeps_data)  # First, since verifying a large checkpoint takes minutes.
            folder = _open_verified(job, path, report)
        except DamagedCheckpoint as error:
            if not own:
                raise
            damaged.append(error)
            continue
        for skipped in damaged:
            report(Notice(f"skipping a damaged checkpoint: {skipped}", warning=True))
        report(Notice(f"{'resuming' if own else 'branching'} from {path}"))
        for key, (old, new) in differences(run["config"], job.config).items():
            report(Notice(f"  changed {key}: {old} -> {new}"))
        if job.model.path.is_relative_to(job.folder.checkpoints.resolve()):
            text = "model.path does not hold the model that the run began with, so the checkpoint's tokenizer is used"
            report(Notice(text, warning=True))
            job = replace(job, model=folder)
        state = RunState.from_json(run["state"])
        state = replace(state, tasks=with_pass_rates(path, state.tasks))
        state = state if keeps_data else replace(state, cursor=DataCursor(), tasks={})
        return replace(job, resume=Resume(folder, state, run["optimizer_format"], is_branch=not own))
    if damaged:
        raise UserError(f"No checkpoint is intact. {damaged[0]} To start again, move {job.folder.checkpoints} away.")
    return job


def branch_point(config: Config, folder: RunFolder) -> list[Path]:
    """Return the checkpoint of `run.branch_from` in a list, which is empty if the run has none."""
    if not config.run.branch_from:
        return []
    if not (path := user_path(config.run.branch_from)).exists():
        raise missing_path("run.branch_from", path)
    if path.resolve().is_relative_to(folder.path.resolve()):
        raise UserError("run.branch_from lies in run.dir. A branch needs a new run.dir.")
    if not (path / MANIFEST).exists():
        inside = [*by_step(path / "checkpoints").values(), *by_step(path).values()]
        hint = f"Did you mean {inside[-1]}?" if inside else "To start from weights alone, use model.path."
        raise UserError(f"run.branch_from: {path} is not a checkpoint. {hint}")
    return [path]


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
        folder = open_without_base(path.resolve(), "run.dir", verify=False)
    except UserError as error:
        raise DamagedCheckpoint(str(error)) from error
    if folder.architecture != job.model.architecture:
        if "config.json" in edited:
            raise corrupt_file(path / "config.json", "it no longer describes the run's model")
        raise UserError(f"model.path has a different config.json from {path}. {_HOW_TO_FIX}")
    for name in edited:
        report(Notice(f"{path / name} has changed since it was saved", warning=True))
    return folder


def _refuse_changes(job: Job, run: dict[str, Any], path: Path, keeps_data: bool) -> None:
    """Raise UserError if the job differs from the checkpoint's `run` in a way that resuming cannot honour."""
    step, changed = run["state"]["step"], differences(run["config"], job.config)
    if job.config.run.steps and job.config.run.steps < step:
        raise UserError(f"run.steps={job.config.run.steps}, but {path} is already at step {step}. Raise it.")
    lora = run["config"].get("lora", asdict(LoraConfig()))
    if wrong := [f"lora.{key}={old or 'null'}" for key, old in lora.items() if old != getattr(job.config.lora, key)]:
        raise UserError(f"{path} was trained with {' '.join(wrong)}. {_HOW_TO_FIX}")
    if BASE_MODEL in run["inputs"] and run["inputs"][BASE_MODEL] != job.inputs[BASE_MODEL]:
        raise UserError(f"{path} holds adapters for another model than model.path. Set that to their base model.")
    fixes = {} if job.lora else {"model.path": _HOW_TO_FIX}
    data_fixes = {spec.key("data.train"): _HOW_TO_FIX_DATA for spec in task_specs(job.config) if keeps_data}
    for key, fix in (fixes | data_fixes).items():
        if key in run["inputs"].keys() & job.inputs.keys() and run["inputs"][key] != job.inputs[key]:
            raise UserError(f"{key} has different contents than when {path} was saved. {fix}")
    for key in _DATA_ORDER if keeps_data else ():
        if key in changed:
            old, new = changed[key]
            raise UserError(f"{key} was {old} and is {new}, which would reorder the run's data. {_HOW_TO_FIX_DATA}")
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
