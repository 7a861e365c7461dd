"""Running a Ray node that, after a scheduler's stop signal, stays up until the run on it has saved."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

from megarl.core.errors import Preempted, RunError, UserError
from megarl.core.system.limits import raise_open_file_limit
from megarl.core.system.processes import kill_when_orphaned
from megarl.core.system.stop import STOP_SIGNALS, StopRequest, blocking_stop_signals
from megarl.launch.ray_cluster import started_node

_POLL_SECONDS = 0.2


def run_node(arguments: list[str], head: str, command: list[str]) -> int:
    """Run `ray start` with the arguments, until `command` ends or else until a stop signal. Return the exit status."""
    raise_open_file_limit()  # `ray start` leaves it alone, and each request to a server is a connection.
    stop = StopRequest(is_deferred=True)
    stop.listen()
    with started_node(arguments) as check_node:
        if command:
            if (status := _run_command(command, stop, check_node)) in (0, UserError.exit_status, Preempted.exit_status):
                return status
            error = RunError(f"The command ended with status {status}. Ray's logs are kept in $TMPDIR/ray-*.")
            error.exit_status = status
            raise error
        _wait_until(lambda: stop.is_set, check_node)
        if _has_running_jobs(head):
            print("Waiting for the cluster's jobs to end. SIGINT stops this node now.", file=sys.stderr, flush=True)
            _wait_until(lambda: not _has_running_jobs(head), check_node)
        return 0


def _run_command(command: list[str], stop: StopRequest, check_node: Callable[[], None]) -> int:
    """Run `command`, pass a stop signal on to it as SIGTERM, and return its exit status as a shell would."""
    stop.check()
    try:
        process = subprocess.Popen(command)
    except OSError as error:
        raise UserError(f"{command[0]} cannot be run: {error.strerror}.") from error
    with blocking_stop_signals():
        kill_when_orphaned([psutil.Process(process.pid)])
    _wait_until(lambda: stop.is_set or process.poll() is not None, check_node)
    process.terminate()
    _wait_until(lambda: process.poll() is not None, check_node)
    if stop.is_set and -process.returncode in STOP_SIGNALS:  # It had not installed its signal handlers yet.
        raise Preempted
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _wait_until(condition: Callable[[], bool], check_node: Callable[[], None]) -> None:
    while not condition():
        check_node()
        time.sleep(_POLL_SECONDS)


def _has_running_jobs(head: str) -> bool:
    """Return whether any Ray job is still running on the cluster whose head is at `head`."""
    from ray.exceptions import RayError
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    host, _, port = head.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=5).close()
        jobs = internal_kv_get_gcs_client().get_all_job_info(
            timeout=2, skip_submission_job_info_field=True, skip_is_running_tasks_field=True
        )
    except ConnectionRefusedError:
        return False
    except (OSError, RayError):  # The head may only be busy. If it is lost, Ray ends this node within a minute or two.
        return True
    return not all(job.is_dead for job in jobs.values())
