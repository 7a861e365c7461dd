"""Finding the rank whose failure ended a job. The others fail soon after, in the collective that they wait in."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megarl.core.errors import MegarlError, ProcessDied, RunError
from megarl.core.tracebacks import short_traceback
from megarl.planning.job import Job
from megarl.tracking.logs import tail

GPU_MEMORY_ADVICE = (
    "Lower train.max_tokens or train.head_chunk, set train.recompute=full or train.offload_optimizer=true, or raise "
    "parallel.tp, pp or cp. `megarl plan` shows what fits on a GPU."
)
_COLLECTIVE_ERROR = re.compile("gloo|nccl|timed out|connection (closed|reset)", re.IGNORECASE)


class LostContact(RunError):
    """A collective failed on this rank, usually because another rank failed first."""


def name_rank(job: Job, rank: int) -> str:
    """Return how messages refer to a rank, such as "Rank 3 on 10.0.0.2"."""
    return f"Rank {rank} on {job.machines[job.placement.ranks[rank].node].address}"


def host_memory_advice(job: Job) -> str:
    """Return the settings that lower a run's use of host memory."""
    if not job.on_gpu:
        more = "lower train.max_tokens or train.head_chunk, set train.recompute=full, or stop other programs"
    elif job.placement.is_shared:  # Everything is offloaded for the servers' turn, whatever the settings say.
        more = "set cluster.colocate=false, or add nodes"
    else:
        more = "turn off train.offload_optimizer, train.offload_reference and teacher.offload, or add nodes"
    return f"Set checkpoint.background=false and checkpoint.rollback=false, {more}."


@contextmanager
def reporting_failure(job: Job, rank: int) -> Iterator[None]:
    """Turn whatever a rank raises into an error that Ray can carry to the launcher."""
    try:
        yield
    except MegarlError:
        raise
    except BaseException as error:
        traceback.print_exc()
        kind = LostContact if isinstance(error, RuntimeError) and _COLLECTIVE_ERROR.search(str(error)) else RunError
        log = job.folder.log(f"rank-{rank}")
        raise kind(f"{name_rank(job, rank)} failed; see {log}.\n{short_traceback(error)}") from None


def explain_failure(job: Job, runs: list[Any]) -> MegarlError | None:
    """Return the error that caused the others, or None if no rank failed. `runs` has each rank's pending Ray call."""
    import ray

    ended = set(ray.wait(runs, num_returns=len(runs), timeout=3)[0])
    errors: list[MegarlError] = []
    for rank, run in enumerate(runs):
        try:
            if run in ended:
                ray.get(run)
        except ray.exceptions.RayTaskError as error:
            errors.append(error.cause if isinstance(error.cause, MegarlError) else RunError(str(error)))
        except ray.exceptions.OutOfMemoryError:
            cause_of_death = "Ray killed it because the machine ran out of host memory"
            return ProcessDied(f"{name_rank(job, rank)} died: {cause_of_death}. {host_memory_advice(job)}")
        except ray.exceptions.RayError:
            log = job.folder.log(f"rank-{rank}")
            end = f"\nThe end of {log}:\n{tail(log)}" if log.exists() else ""
            advice = f"If the machine ran out of host memory: {host_memory_advice(job)}"
            return ProcessDied(f"{name_rank(job, rank)} died. {advice}{end}")
    if cause := next((error for error in errors if not isinstance(error, LostContact)), None):
        return cause
    if errors and (stuck := [rank for rank, run in enumerate(runs) if run not in ended]):
        log = job.folder.log(f"rank-{stuck[0]}")
        return RunError(f"{name_rank(job, stuck[0])} is stuck; see {log}. Another rank waited for it. {errors[0]}")
    return errors[0] if errors else None
