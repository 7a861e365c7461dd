"""The default launcher. Ray starts the ranks, and this process shows their progress and watches for failures."""

import math
import tempfile
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from megarl.config.schema import Config
from megarl.core.errors import MegarlError, Preempted, ProcessDied, RunError
from megarl.core.records import Event, Notice, Phase
from megarl.core.system.stop import StopRequest
from megarl.launch.preflight import prepare_job
from megarl.launch.rank_failures import explain_failure, name_rank
from megarl.launch.reservation import reserve, running_ray
from megarl.launch.session import run_session
from megarl.planning.job import Job
from megarl.rollout.driver_env import DriverEnv

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorProxy

    from megarl.launch.rank_actor import Rank


def train_on_ray(config: Config, stop: StopRequest) -> None:
    """Check the config, start the ranks as Ray actors, and return when the run has finished."""
    with (
        reserve(config) as reservation,
        run_session(prepare_job(config, reservation.machines), stop, "launcher") as (job, report),
        tempfile.TemporaryDirectory(prefix="megarl-") as scratch,
        running_ray(job, reservation) as coordinator,
    ):
        from megarl.launch.rank_actor import Rank
        from megarl.rollout.ray_calls import start_actor

        options, driver_env = {"num_cpus": 0, "max_concurrency": 2}, DriverEnv.here()
        ranks = [
            start_actor(Rank, options | {"scheduling_strategy": reservation.nodes[slot.node]}, job, rank, driver_env)
            for rank, slot in enumerate(job.placement.ranks)
        ]
        rendezvous = ranks[0].listen.remote() if reservation.machines else f"{scratch}/store"
        _watch(job, ranks[0], [rank.train.remote(rendezvous, coordinator) for rank in ranks], stop, report)


def _watch(
    job: Job,
    rank_zero: "ActorProxy[Rank]",
    runs: "list[ObjectRef[None]]",
    stop: StopRequest,
    report: Callable[[Event], None],
) -> None:
    """Relay rank 0's events until the ranks' `runs` end. Raise the root cause if a rank fails or hangs."""
    import ray

    from megarl.rollout.ray_calls import ray_result

    running, timeout = runs, 60 * job.config.cluster.timeout_minutes
    deadline = math.inf  # For an update's next progress event. If all ranks hang, no collective times out.
    try:
        while running:
            ended, running = ray.wait(running, timeout=0.25)
            if ended and running:  # Let rank 0 report its last events.
                more, running = ray.wait(running, num_returns=len(running), timeout=1)
                ended += more
            # Only rank 0 is told of a stop. The others learn of it in the loop's next collective check.
            events = rank_zero.poll.remote(stop.is_set)
            if not ray.wait([events], timeout=timeout)[0]:
                raise RunError(f"{name_rank(job, 0)} is stuck: it did not answer within cluster.timeout_minutes.")
            for event in ray_result(events):
                report(event)
                if isinstance(event, Phase):  # A checkpoint may be announced in the middle of an update.
                    deadline = time.monotonic() + 2 * timeout if event.name == "update" else math.inf
            if time.monotonic() > deadline:
                raise RunError(
                    f"{name_rank(job, 0)} is stuck: its update made no progress for twice cluster.timeout_minutes."
                )
            ray_result(ended)
    except MegarlError as error:
        if not error.is_on_all_ranks and not isinstance(error, Preempted):
            error = explain_failure(job, runs) or error
        if stop.is_set and isinstance(error, ProcessDied):  # Exit as preempted, so that the scheduler requeues the job.
            report(Notice(f"while stopping, perhaps before the checkpoint was complete: {error}", warning=True))
            raise Preempted from None
        raise error from None
