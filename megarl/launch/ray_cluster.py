"""Starting and joining Ray. Every Ray process that this process starts also ends with it."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from megarl.core.errors import Preempted, RunError, UserError
from megarl.core.system.network import LOOPBACK
from megarl.core.system.processes import kill, kill_when_orphaned
from megarl.core.system.stop import STOP_SIGNALS
from megarl.platform.ray_patches import disable_api_server, starting_only_what_actors_need

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # The job assigns the GPUs.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would copy the folder and install again.
    "RAY_worker_niceness": "0",  # By default its workers yield to every other process of the machine.
    "no_grpc_proxy": "*",
    # Actors compute on threads other than the main one, whose arenas glibc shrinks after every pass.
    "MALLOC_ARENA_MAX": "1",
}
_MAX_FOLDER_BYTES = 40  # A socket's path holds 107 bytes, and Ray adds up to 66 to its folder's.


def import_ray(token: str | None = None, on_loopback: bool = False) -> Any:
    """Set the environment variables that Ray reads on import, then import and return it.

    Without `token`, authentication stays as the user configured it.
    """
    os.environ.update(_ENVIRONMENT)
    if token:
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
    if on_loopback:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, this keeps Ray on 127.0.0.1.
    import ray

    disable_api_server(ray)
    return ray


@contextlib.contextmanager
def private_ray(namespace: str, address: str = LOOPBACK) -> Iterator[Any]:
    """Run a Ray head node with a new token within the block, and yield the `ray` module.

    Other machines can join it unless `address` is loopback.
    """
    ray = import_ray(secrets.token_hex(32), on_loopback=address == LOOPBACK)
    # No actor reserves a CPU, and Ray would start an idle worker for each.
    options = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": False, "_node_ip_address": address}
    options |= {"namespace": namespace, "log_to_driver": False}

    def start() -> None:
        with starting_only_what_actors_need(ray):
            ray.init("local", _temp_dir=folder, **options)

    with _temp_folder() as folder, _killed_on_exit(start) as started:
        try:
            yield ray
        finally:
            processes = started()  # Once Ray is down, its workers have no parent.
            ray.shutdown()
            kill(processes)


@contextlib.contextmanager
def ray_node(head: str, token: str, address: str) -> Iterator[None]:
    """Keep this machine joined to the private cluster at `head` within the block."""
    import_ray(token)
    command = [sys.executable, "-m", __name__, f"--address={head}", f"--node-ip-address={address}", "--block"]
    command += ["--num-cpus=0", "--num-gpus=0"]
    with _temp_folder() as folder, _killed_on_exit(lambda: subprocess.Popen([*command, f"--temp-dir={folder}"])):
        yield


@contextlib.contextmanager
def started_node(arguments: list[str]) -> Iterator[Callable[[], None]]:
    """Run `ray start` in this process. Yield a function that raises an error if the node has died."""
    import_ray()
    with _temp_folder() as folder, _killed_on_exit(lambda: _start_node(arguments, folder)) as started:
        essential = {}
        for process in started():
            with contextlib.suppress(psutil.NoSuchProcess):
                if (name := process.name()) in ("gcs_server", "raylet"):
                    essential[name] = process

        def check() -> None:
            for name, process in essential.items():
                if psutil.wait_procs([process], timeout=0)[0]:
                    raise RunError(f"Ray's {name} has died. Its logs are in {_logs_in(folder)}.")

        yield check


@contextlib.contextmanager
def connected(ray: Any, head: str, namespace: str, address: str | None = None) -> Iterator[Any]:
    """Stay connected to the running cluster at `head` within the block, and yield the `ray` module."""
    options = {"_node_ip_address": address} if address else {}
    try:
        with _shield_stop_signals():
            ray.init(head, namespace=namespace, log_to_driver=False, **options)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(f"cluster.address: Ray at {head} cannot be joined: {str(error).splitlines()[0]}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def run_ray_start(arguments: list[str]) -> None:
    """Run `ray start` in this process, with megarl's environment variables and runtime patch."""
    import_ray()
    from ray.scripts.scripts import start

    start(arguments, prog_name="megarl node", standalone_mode=False)


def _start_node(arguments: list[str], folder: str) -> None:
    try:
        run_ray_start([*arguments, f"--temp-dir={folder}"])
    except Exception as error:
        raise RunError(f"Ray did not start: {error}\nIts logs are in {_logs_in(folder)}.") from error


def _logs_in(folder: str) -> Path:
    return Path(folder, "session_latest", "logs").resolve()


@contextlib.contextmanager
def _temp_folder() -> Iterator[str]:
    """Yield a new folder for one node's sockets, logs and spilled objects. It is kept only after a failure."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    try:
        Path(parent).mkdir(parents=True, exist_ok=True)
        folder = short_path = Path(tempfile.mkdtemp(prefix="ray-", dir=parent))
        if len(os.fsencode(folder)) > _MAX_FOLDER_BYTES:
            short_path = Path("/tmp", folder.name)
            short_path.symlink_to(folder)
    except OSError as error:
        raise UserError(f"Ray's folder cannot be made: {error}. Set RAY_TMPDIR to a short, writable path.") from error
    has_failed = False
    try:
        yield str(short_path)
    except Exception as error:
        has_failed = not isinstance(error, Preempted | UserError)
        raise
    finally:
        if not has_failed:
            shutil.rmtree(folder, ignore_errors=True)
            if short_path != folder:
                short_path.unlink(missing_ok=True)


@contextlib.contextmanager
def _shield_stop_signals() -> Iterator[None]:
    """Block the stop signals while Ray starts, and restore megarl's handlers afterwards.

    `ray.init` installs a SIGTERM handler that exits without saving. Also, a scheduler signals every process of a job.
    Ray's processes inherit the blocked signals, so they stay alive until the checkpoint is saved.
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
def _killed_on_exit(start: Callable[[], object]) -> Iterator[Callable[[], list[psutil.Process]]]:
    """Call `start`, and kill the processes started from then on when the block or this process ends.

    Yield a function that lists those processes. Older children, such as W&B's, are left alone.
    """
    before = set(psutil.Process().children(recursive=True))

    def started() -> list[psutil.Process]:
        return [child for child in psutil.Process().children(recursive=True) if child not in before]

    first: list[psutil.Process] = []
    try:
        with _shield_stop_signals():
            start()
            # If this process is killed, Ray's agents would go on for a minute, trying to report it.
            kill_when_orphaned(first := started())
        yield started
    finally:
        interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second Ctrl-C must not leave them running.
        kill([*first, *started()])
        signal.signal(signal.SIGINT, interrupt)


if __name__ == "__main__":
    run_ray_start(sys.argv[1:])
