"""Opening model.path for training. A run that resumes can do without it, unless it needs a reference model."""

import contextlib
from collections.abc import Callable
from typing import Any

from megarl.checkpoint.model_folder import ModelFolder, open_model
from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.files import by_step, user_path
from megarl.launch.resume import read_run
from megarl.models.architecture import Architecture
from megarl.tracking.run_folder import RunFolder

# Among a run's fingerprints, "model.path" is that of the model that it began with. Each value that the key has had
# is there too, under this prefix, so that a command that once worked still does after that folder is pruned.
_EARLIER = "model.path="


def open_starting_model(config: Config, check: Callable[[Architecture], object]) -> tuple[ModelFolder, dict[str, str]]:
    """The model and the fingerprints to record. The model is the newest checkpoint if that stands in for model.path."""
    folder, name = RunFolder(user_path(config.run.dir)), config.model.path
    if not (newest := _newest_checkpoint(folder)):
        model = open_model(name, "model.path", check)
        _refuse_own_output(model, folder)
        return model, dict.fromkeys(["model.path", _EARLIER + name], model.fingerprint())

    checkpoint, run = newest
    original = run["inputs"]["model.path"]
    known = {_EARLIER + run["config"]["model"]["path"]: original}  # Version 1 recorded only this one.
    known |= {key: value for key, value in run["inputs"].items() if key.startswith("model.path")}
    reference_key = next((key for key in ("kl_coef", "kl_reward") if getattr(config.algorithm, key)), None)
    try:
        # Only a reference model is loaded from it, so only then is it worth reading whole.
        model = open_model(name, "model.path", check, verify=bool(reference_key))
    except UserError as error:
        if _EARLIER + name not in known:
            raise
        check(checkpoint.architecture)  # So that a wrong setting is not taken for a lost model.
        cause = str(error)
    else:
        found = model.fingerprint()
        if found == original or found not in {*known.values(), *_latest_fingerprints(checkpoint, folder)}:
            _refuse_own_output(model, folder, f"Use a new run.dir, or resume with model.path={checkpoint.path}.")
            # Resuming refuses other weights.
            return model, known | dict.fromkeys(["model.path", _EARLIER + name], found)
        known[_EARLIER + name] = found
        cause = f"model.path: {name} holds weights that this run has trained."
    if reference_key:
        raise UserError(
            f"{cause} algorithm.{reference_key} needs the model that the run began with as its reference, and no "
            "checkpoint holds that. Set model.path to a copy of it, or go on without a reference model."
        )
    return checkpoint, known


def _newest_checkpoint(folder: RunFolder) -> tuple[ModelFolder, dict[str, Any]] | None:
    """Not verified yet. Whichever is resumed in the end has the same architecture."""
    for path in reversed(by_step(folder.checkpoints).values()):
        with contextlib.suppress(UserError):
            if run := read_run(path):
                return open_model(path.resolve(), "run.dir", verify=False), run
    return None


def _latest_fingerprints(checkpoint: ModelFolder, folder: RunFolder) -> set[str]:
    """Of the run's latest weights, in each form that it has written them."""
    found = {checkpoint.fingerprint()}
    for path in (folder.hf, folder.snapshots / checkpoint.path.name):
        with contextlib.suppress(UserError):
            found.add(ModelFolder(path, checkpoint.architecture, is_megatron=False).fingerprint())
    return found


def _refuse_own_output(model: ModelFolder, folder: RunFolder, advice: str = "Use a new run.dir.") -> None:
    outputs = folder.hf, folder.checkpoints, folder.snapshots
    if any(model.path.is_relative_to(path.resolve()) for path in outputs):
        raise UserError(f"model.path is an output of this run.dir, which the run replaces. {advice}")
