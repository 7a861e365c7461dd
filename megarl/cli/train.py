"""`megarl train`: loading the config, choosing the launcher, and restarting after a failure."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from megarl.config.load import check_training_data, load_config
from megarl.config.schema import Config
from megarl.config.show import to_yaml
from megarl.core.errors import MegarlError, Preempted, RunError
from megarl.core.printable import printable
from megarl.core.system.processes import die_with_parent
from megarl.core.system.stop import StopRequest
from megarl.launch.machine_checks.checks import check_local_machine, prepare_process

_ENVIRONMENT = {
    "NCCL_CUMEM_ENABLE": "0",  # As SGLang sets it. Both ends of the weight push must agree.
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # Megatron needs it to overlap tensor-parallel communication.
    "THP_MEM_ALLOC_ENABLE": "1",  # Large CPU tensors in huge pages: far fewer page faults.
}
_RESTARTS = "MEGARL_RESTARTS"  # The environment variable that carries the count of restarts to the new process.


def train(
    conf: Annotated[
        Path, typer.Argument(help="A YAML config file, or a name from `megarl recipes`.", show_default=False)
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings that override the config, such as optim.lr=2e-6."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the resolved config as YAML, and do not train.")
    ] = False,
) -> None:
    """Train a model, or resume training.

    If run.dir has a checkpoint, the run resumes from it. Ray starts the ranks. To have torchrun start them, use
    `torchrun ... -m megarl train`.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    config = load_config(conf, overrides or [])
    check_training_data(config)
    if not dry_run:
        run_training(config)
    elif not _is_torchrun() or os.environ["RANK"] == "0":
        print(to_yaml(config), end="")


def run_training(config: Config) -> None:
    """Train under the launcher that started this process, which the run takes over."""
    is_torchrun = _is_torchrun()
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    notices = prepare_process(config)
    if notices and os.environ.get("LOCAL_RANK", "0") == "0":
        print("\n".join(f"warning: {printable(notice)}" for notice in notices), file=sys.stderr)
    stop, environment = StopRequest(), dict(os.environ)
    stop.listen()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A script that starts us with & leaves it ignored.
    if not is_torchrun:  # Survive a closed terminal. Under torchrun that is futile, since it ends its ranks.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        if is_torchrun:
            from megarl.launch.on_torchrun import train_on_torchrun

            train_on_torchrun(config, stop)
        else:
            from megarl.launch.on_ray import train_on_ray

            check_local_machine(config)
            train_on_ray(config, stop)
    except KeyboardInterrupt:
        raise RunError("Interrupted. The same command resumes from the newest checkpoint.") from None
    except RunError as error:
        if (restarts := int(os.environ.get(_RESTARTS, 0)) + 1) > config.run.max_restarts or stop.is_set:
            raise
        print(f"error: {printable(error)}", file=sys.stderr)
        print(f"restart {restarts} of {config.run.max_restarts}", file=sys.stderr, flush=True)
        # The process is replaced, since neither Ray nor torch can be initialised twice in one.
        os.execve(sys.executable, sys.orig_argv, environment | {_RESTARTS: str(restarts)})
    except Exception as error:
        if stop.is_set and not isinstance(error, MegarlError):
            raise Preempted from None  # Ray wraps what a signal handler raises while it waits.
        raise


def _is_torchrun() -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
