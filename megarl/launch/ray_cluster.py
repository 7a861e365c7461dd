"""A private Ray instance on loopback, which ends with the run."""

import contextlib
import os
import secrets
import signal
from collections.abc import Iterator
from typing import Any

import psutil

from megarl.job import Job
from megarl.processes import kill, kill_when_orphaned
from megarl.stop import STOP_SIGNALS

NAMESPACE = "megarl"

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what keeps Ray on 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # The job assigns the GPUs.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would copy the folder and install again.
    "no_grpc_proxy": "*",
    # Actors compute on threads other than the main one, whose arenas glibc shrinks after every pass.
    "MALLOC_ARENA_MAX": "1",
}


def import_ray(token: str | None = None) -> Any:
    """Ray reads these variables when it is imported."""
    os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=token or secrets.token_hex(32))
    import ray

    # The only runtime patch to Ray. Even without a dashboard or usage statistics, this process would query
    # cloud metadata addresses. Actors do not need it.
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    return ray


def keep_on_loopback() -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")


@contextlib.contextmanager
def signals_kept_from_ray() -> Iterator[None]:
    """Around `ray.init`, which installs a SIGTERM handler of its own that exits without saving.

    A scheduler signals every process of a job. Ray's inherit the blocked signals, so they outlast the save.
    """
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def local_ray(job: Job, coordinator_name: str | None = None) -> Iterator[Any]:
    """Start Ray and, unless the job replays, the coordinator, which the block is given."""
    ray, coordinator = import_ray(), None
    before = set(psutil.Process().children(recursive=True))

    def started() -> list[psutil.Process]:
        return [child for child in psutil.Process().children(recursive=True) if child not in before]

    try:
        with signals_kept_from_ray():
            ray.init(
                address="local",
                namespace=NAMESPACE,
                num_cpus=0,  # No actor reserves any, and Ray would start an idle worker for each.
                num_gpus=0,
                include_dashboard=False,
                log_to_driver=False,
            )
            # If this process is killed, Ray's agents would go on for a minute, trying to report it.
            kill_when_orphaned(started())
        if not job.config.rollout.replay:
            from megarl.rollout.coordinator import start_coordinator

            coordinator = start_coordinator(job, coordinator_name)
        yield coordinator
    finally:
        interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second Ctrl-C must not leave them running.
        processes = started()
        if coordinator:
            ray.wait([coordinator.stop.remote()], timeout=3)
        ray.shutdown()
        kill(processes)
        signal.signal(signal.SIGINT, interrupt)
