"""The `cluster`, `eval`, `checkpoint`, `tracking` and `run` sections of a config."""

from dataclasses import dataclass
from typing import Literal

from megarl.config.sections.setting import Auto, setting

OptimizerFormat = Literal["reshardable", "fixed_layout"]


@dataclass
class ClusterConfig:
    """These settings describe the machines that the run uses. See [Clusters](clusters.md)."""

    nodes: int = setting(1, "Run on this many machines. More than one needs torchrun or `cluster.address`.", at_least=1)
    address: str | None = setting(
        None,
        "Join the running Ray cluster at this `HOST:PORT`, or let Ray find one with `auto`. `null` starts a private "
        "Ray instance.",
    )
    interface: str | None = setting(
        None,
        "Connect the machines through this network interface, such as `ib0`. `null` uses the one that leads to the "
        "head node.",
    )
    gpus_per_node: int | Auto = setting(
        "auto", "Use this many GPUs on each machine. `auto` uses all visible ones, and 0 runs on the CPU.", at_least=0
    )
    colocate: bool = setting(
        True,
        "Put the trainer and the engines on the same GPUs, where they take turns. `false` gives each its own GPUs. A "
        "CPU run ignores it.",
    )
    threads: int | Auto = setting(
        "auto",
        "Give each CPU rank and engine this many threads. `auto` uses `OMP_NUM_THREADS` if it is set, and otherwise "
        "divides the cores evenly.",
        at_least=1,
    )
    site_checks: Literal["error", "warn"] = setting(
        "error",
        "Handle a failed [check of the machine](doctor.md) in this way: `error` refuses to start the run, and `warn` "
        "starts it anyway.",
    )
    timeout_minutes: float = setting(
        30.0, "End the job when one rank keeps the others waiting for this many minutes.", above=0
    )


@dataclass
class EvalConfig:
    """These settings control evaluation on `data.eval`, also in `megarl eval`. See [Evaluation](evaluation.md)."""

    every: int | None = setting(
        None,
        "Evaluate once in this many steps, and after the last step. `null` evaluates only after the last step, and at "
        "the start with `eval.before`.",
        at_least=1,
    )
    before: bool = setting(True, "Evaluate the starting model before training, and log it as step 0.")
    samples: int = setting(1, "Sample this many episodes for each held-out problem.", at_least=1)
    temperature: float | None = setting(
        None,
        "Sample evaluations at this temperature, where 0 is greedy decoding. `null` uses `rollout.temperature`.",
        at_least=0,
    )
    max_problems: int | None = setting(
        None,
        "Evaluate at most this many problems, taken evenly from the start of each source, but at least one from each. "
        "`null` evaluates all of them.",
        at_least=1,
    )
    top_p: float | None = setting(
        None, "Sample evaluations with this top-p. `null` uses `rollout.top_p`.", above=0, at_most=1
    )
    top_k: int | None = setting(
        None, "Sample evaluations with this top-k, where 0 sets no limit. `null` uses `rollout.top_k`.", at_least=0
    )


@dataclass
class CheckpointConfig:
    """These settings control what is saved and kept. See [Checkpoints](checkpoints.md).

    `run.save_every` and `run.save_minutes` decide when to save.
    """

    keep: int = setting(2, "Keep this many of the newest checkpoints, and delete older ones.", at_least=1)
    best_metric: str | None = setting(
        None,
        "Also save and keep the checkpoint of the step that is best by this metric, such as `eval/accuracy`. `null` "
        "tracks no best step.",
    )
    best_mode: Literal["max", "min"] = setting(
        "max", "Treat the highest (`max`) or the lowest (`min`) value of `checkpoint.best_metric` as the best."
    )
    optimizer_format: OptimizerFormat = setting(
        "reshardable",
        "Leave this out, since it has no effect. Both values write a checkpoint that resumes on any parallel layout, "
        "with each rank reading only its own shard.",
    )
    hf_every: int | None = setting(
        None,
        "Write a Hugging Face copy of the policy to `snapshots/` once in this many steps. `null` writes only the "
        "final model, to `hf/`.",
        at_least=1,
    )
    rollback: bool | Auto = setting(
        "auto",
        "Copy the weights and optimizer state to host memory before a step with several updates, so that the previous "
        "step can still be saved if this one fails halfway. `auto` does so if that fills at most half of a node's "
        "memory. Colocated runs usually have such a copy already.",
    )
    final: bool = setting(True, "Save a checkpoint after the last step, so that the run can be extended later.")
    background: bool | Auto = setting(
        "auto",
        "Write checkpoints from a copy in host memory while training goes on. `auto` does so if the copy fits, and "
        "warns otherwise. With `false`, training waits for each write, and no copy is made.",
    )


@dataclass
class TrackingConfig:
    """These settings choose where metrics are logged. See [Metrics](metrics.md)."""

    loggers: list[Literal["console", "tensorboard", "wandb"]] = setting(
        ["console"], "Also log metrics to `tensorboard` or `wandb`. The `console` and `metrics.jsonl` are always on."
    )
    project: str = setting("megarl", "Log the run to this Weights & Biases project.")
    entity: str | None = setting(
        None, "Log the run under this Weights & Biases team or user. `null` uses the account's default."
    )
    name: str | None = setting(
        None, "Give the run this name in Weights & Biases. `null` uses the name of the run's folder."
    )
    tags: list[str] | None = setting(None, "Give the run these tags in Weights & Biases. `null` adds none.")


@dataclass
class RunConfig:
    """These settings control the run's folder, length, seed and saving. See [Running](running.md)."""

    dir: str | None = setting(
        None,
        "Write the run's metrics, checkpoints and final model to this folder, and resume from it if it holds a "
        "checkpoint. `null` uses `runs/NAME`, where NAME is the config file's name without its suffix.",
    )
    branch_from: str | None = setting(
        None,
        "Begin a new folder from this checkpoint of another run, with its step, its weights and Adam's state. `null` "
        "begins at step 0 from `model.path`.",
    )
    branch_keeps_data: bool = setting(
        True,
        "Keep the place in the data that `run.branch_from` had reached. `false` starts the data afresh, and so allows "
        "another `data.train` or `run.seed`.",
    )
    steps: int | None = setting(
        None,
        "Train for this many rollout steps. With `run.epochs` too, the first limit ends the run. `null` leaves the "
        "length to `run.epochs`.",
        at_least=1,
    )
    epochs: int | None = setting(
        None,
        "Train for this many passes over the data. `null` repeats the data until `run.steps`, or makes one pass if "
        "that is `null` too.",
        at_least=1,
    )
    seed: int = setting(
        0,
        "Derive the order of the data, the sampling seeds and the initial adapters and value head from this seed.",
        at_least=0,
    )
    save_every: int | None = setting(
        None,
        "Save a checkpoint once in this many steps. `null` leaves saving to `run.save_minutes` and `checkpoint.final`.",
        at_least=1,
    )
    save_minutes: float | None = setting(
        30.0,
        "Save a checkpoint after a step if this many minutes have passed since the last one. `null` turns timed saves "
        "off.",
        above=0,
    )
    save_rollouts: bool = setting(
        False, "Write each step's rows to `rollouts/` in the run's folder, where `rollout.replay` can read them."
    )
    rollout_format: Literal["jsonl", "parquet"] = setting(
        "jsonl",
        "Save each step's rows as one text file (`jsonl`), or as a folder of `parquet` files, which is smaller and "
        "much faster to write and to replay.",
    )
    max_restarts: int = setting(
        0,
        "Let `megarl train` restart itself and resume this many times after a failure. It does not apply under "
        "torchrun, which has its own `--max-restarts`.",
        at_least=0,
    )
    report: bool = setting(False, "Write `report.html` at the end of the run, as `megarl report` does.")
    profile_step: int | None = setting(
        None,
        "Write a PyTorch profiler trace of the step with this number to `profiles/`. `null` profiles no step.",
        at_least=1,
    )
