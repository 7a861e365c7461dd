"""The run's length, folder, checkpoints and logs."""

from pathlib import Path

from megarl.config.schema import CheckpointConfig
from megarl.config.verl.data_files import as_list
from megarl.config.verl.draft import Draft
from megarl.config.verl.script import Script

_LOGGERS = ("console", "tensorboard", "wandb")


def translate(script: Script, draft: Draft) -> None:
    draft.copy("run.epochs", "trainer.total_epochs")
    draft.copy("run.steps", "trainer.total_training_steps")
    draft.copy_if_given("run.seed", "data.seed")
    if script["data.val_files"]:
        draft.copy("eval.before", "trainer.val_before_train")
        if script["trainer.test_freq"] > 0:
            draft.copy("eval.every", "trainer.test_freq")
    _folder(script, draft)
    _saving(script, draft)
    _tracking(script, draft)


def _folder(script: Script, draft: Draft) -> None:
    project, experiment = "trainer.project_name", "trainer.experiment_name"
    if script["trainer.default_local_dir"]:
        draft.copy("run.dir", "trainer.default_local_dir")
    else:
        draft.set("run.dir", f"checkpoints/{script[project]}/{script[experiment]}", project, experiment)
    if script["trainer.resume_mode"] not in ("auto", "disable"):
        draft.refuse("trainer.resume_mode", "megarl cannot read verl's checkpoints; start from an exported model")
    elif script["trainer.resume_mode"] == "disable":
        draft.warn("megarl always resumes if run.dir holds one of its checkpoints. To start again, change run.dir.")
    if any(Path(draft["run.dir"]).glob("global_step_*")):
        draft.warn("run.dir holds checkpoints of verl, from which megarl cannot resume. Choose another folder.")


def _saving(script: Script, draft: Draft) -> None:
    keep = "trainer.max_actor_ckpt_to_keep"
    if script["trainer.save_freq"] > 0:
        draft.copy("run.save_every", "trainer.save_freq")
        if script[keep]:
            draft.copy("checkpoint.keep", keep)
        else:
            draft.warn(
                f"verl keeps every checkpoint, and megarl the newest {CheckpointConfig().keep}. To keep more, set "
                "checkpoint.keep or checkpoint.hf_every."
            )
    if script["trainer.save_rollout"] or script["trainer.rollout_data_dir"]:
        draft.set("run.save_rollouts", True, "trainer.save_rollout", "trainer.rollout_data_dir")


def _tracking(script: Script, draft: Draft) -> None:
    draft.copy_if_given("tracking.project", "trainer.project_name")
    draft.copy_if_given("tracking.name", "trainer.experiment_name")
    if "trainer.logger" in script:  # verl's default uploads to wandb, which should not start unasked.
        loggers = as_list(script["trainer.logger"])
        draft.set("tracking.loggers", [name for name in loggers if name in _LOGGERS] or ["console"], "trainer.logger")
        if missing := [name for name in loggers if name not in _LOGGERS]:
            draft.warn(f"megarl cannot log to {', '.join(missing)}. Every metric is in metrics.jsonl.")
