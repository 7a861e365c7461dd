"""The Ray actor that runs a server's follower on another node than its worker's.

The worker owns the actor, so Ray ends it if the worker dies, and the follower's processes end with the actor.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from megarl.core.errors import MegarlError, ServerLost
from megarl.core.system.processes import never_import_torch
from megarl.core.system.stop import ignore_stop_signals
from megarl.engines.interface import EngineSettings
from megarl.engines.ports import free_ports
from megarl.engines.sglang.followers import run_follower
from megarl.planning.job import Job
from megarl.rollout.driver_env import DriverEnv
from megarl.rollout.engine_setup import engine_gpus
from megarl.rollout.ray_calls import start_actor

_KILL_SECONDS = 60  # Freeing a GPU can take this long. A node that is cut off never answers.


async def run_remote_follower(
    job: Job, number: int, env: DriverEnv, nodes: Sequence[Any], settings: EngineSettings
) -> MegarlError:
    """Do what `run_follower` does, on the follower's own node. `nodes` has each node's scheduling strategy."""
    node_rank = settings.node_rank
    options = {"num_cpus": 0, "scheduling_strategy": nodes[job.placement.servers[number].node + node_rank]}
    gpus, log = engine_gpus(job, number, node_rank), job.folder.log(f"sglang-{number}-node-{node_rank}")
    host = start_actor(FollowerHost, options, replace(settings, gpus=gpus, log=log), env)
    try:
        return await host.run.remote()
    except RayError as error:
        return ServerLost(f"Its Ray actor on {settings.addresses[node_rank]} failed: {error}")
    finally:
        with contextlib.suppress(RayError, TimeoutError):
            async with asyncio.timeout(_KILL_SECONDS):
                await host.kill.remote()
        ray.kill(host)


class FollowerHost:
    """Runs one follower, once. A server that is replaced gets new actors."""

    def __init__(self, settings: EngineSettings, env: DriverEnv) -> None:
        env.enter(settings.log, settings.addresses[settings.node_rank], settings.gpus)
        ignore_stop_signals()
        never_import_torch()
        self._settings = settings
        self._running: asyncio.Task[MegarlError] | None = None

    @ray.method
    async def run(self) -> MegarlError:
        """Start the follower, and return why it ended."""
        rendezvous = self._settings.ports[1]
        (health_port,) = free_ports(1)  # The first node's HTTP port may be taken here.
        self._running = asyncio.create_task(run_follower(replace(self._settings, ports=(health_port, rendezvous))))
        await asyncio.wait([self._running])
        return ServerLost("An SGLang server was stopped.") if self._running.cancelled() else self._running.result()

    @ray.method
    async def kill(self) -> None:
        """Kill the follower's processes, and return once they have ended."""
        if self._running:
            self._running.cancel()
            await asyncio.wait([self._running])
