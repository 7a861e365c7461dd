"""Opening model.path for training. A resumed run does not need it, unless it has a reference model or LoRA."""

import contextlib
from collections.abc import Callable
from typing import Any

from megarl.checkpoint.model_folder import BASE_MODEL, ModelFolder, open_model, open_without_base
from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.files import by_step, user_path
from megarl.launch.resume import branch_point, read_run
from megarl.models.architecture import Architecture
from megarl.tracking.run_folder import RunFolder

# A checkpoint stores the fingerprint of the run's original model under "model.path". It also stores one for each value
# that model.path has had, under this prefix, so that a command that once worked still works after that folder is gone.
_PAST_PATH_PREFIX = "model.path="


def open_starting_model(config: Config, check: Callable[[Architecture], object]) -> tuple[ModelFolder, dict[str, str]]:
    """Return the model that the job starts from, and the fingerprints to store in its checkpoints.

    The model is the run's newest checkpoint if model.path is gone or holds weights that this run trained. `check` is
    called with the architecture before any weights are downloaded.
    """
    folder, name = RunFolder(user_path(config.run.dir)), config.model.path
    newest = _newest_checkpoint(folder, config)
    if not newest or config.lora.rank or BASE_MODEL in newest[1]["inputs"]:  # No checkpoint holds the whole model.
        model = open_model(name, "model.path", check, needs_tokenizer=needs_engines(config))
        _refuse_own_output(model, folder)
        base = {BASE_MODEL: model.base.fingerprint()} if config.lora.rank else {}
        return model, dict.fromkeys(["model.path", _PAST_PATH_PREFIX + name], model.fingerprint()) | base

    checkpoint, run = newest
    original = run["inputs"]["model.path"]
    known = {_PAST_PATH_PREFIX + run["config"]["model"]["path"]: original}  # Version 1 recorded only this one.
    known |= {key: value for key, value in run["inputs"].items() if key.startswith("model.path")}
    reference_key = None if config.reference.path else config.algorithm.reference_key
    try:
        # Its weights are loaded only for a reference model, so only then are they worth verifying.
        model = open_model(name, "model.path", check, verify=bool(reference_key))
    except UserError as error:
        if _PAST_PATH_PREFIX + name not in known:
            raise
        check(checkpoint.architecture)  # So that a wrong setting is not taken for a lost model.
        cause = str(error)
    else:
        found = model.fingerprint()
        if found == original or found not in {*known.values(), *_latest_fingerprints(checkpoint, folder)}:
            _refuse_own_output(model, folder, f"Use a new run.dir, or resume with model.path={checkpoint.path}.")
            # If these are not the original weights, `with_resume` refuses them.
            return model, known | dict.fromkeys(["model.path", _PAST_PATH_PREFIX + name], found)
        known[_PAST_PATH_PREFIX + name] = found
        cause = f"model.path: {name} holds weights that this run has trained."
    if reference_key:
        raise UserError(
            f"{cause} algorithm.{reference_key} needs the model that the run began with as its reference, and no "
            "checkpoint holds that. Set model.path to a copy of it, or go on without a reference model."
        )
    return checkpoint, known


def _newest_checkpoint(folder: RunFolder, config: Config) -> tuple[ModelFolder, dict[str, Any]] | None:
    """Return the newest checkpoint that opens, or else the one to branch from, with its training state, or None.

    Its contents are not verified. An older one may be resumed instead, but has the same architecture.
    """
    for path in reversed(by_step(folder.checkpoints).values() or branch_point(config, folder)):
        with contextlib.suppress(UserError):
            if run := read_run(path):
                return open_without_base(path.resolve(), "run.dir", verify=False), run
    return None


def _latest_fingerprints(checkpoint: ModelFolder, folder: RunFolder) -> set[str]:
    """Return the fingerprints of the run's latest weights as a checkpoint, as `hf/` and as a snapshot."""
    found = {checkpoint.fingerprint()}
    for path in (folder.hf, folder.snapshots / checkpoint.path.name):
        with contextlib.suppress(UserError):
            found.add(ModelFolder(path, checkpoint.architecture, is_megatron=False).fingerprint())
    return found


def _refuse_own_output(model: ModelFolder, folder: RunFolder, advice: str = "Use a new run.dir.") -> None:
    """Raise UserError if the model lies in a part of the run's folder that the run overwrites."""
    outputs = folder.hf, folder.adapter, folder.checkpoints, folder.snapshots
    inputs = model.path, *([model.adapter.path] if model.adapter else [])
    if any(path.is_relative_to(output.resolve()) for path in inputs for output in outputs):
        raise UserError(f"model.path is an output of this run.dir, which the run replaces. {advice}")
