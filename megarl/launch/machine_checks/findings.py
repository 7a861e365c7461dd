"""What a run needs of a machine, and what a check of the machine finds."""

import math
from dataclasses import dataclass

from megarl.config.schema import Config
from megarl.planning.hardware import Machine, server_concurrency
from megarl.planning.server_sizing import server_load


@dataclass(frozen=True)
class Finding:
    seen: str
    fix: str = ""  # Empty if nothing is wrong.
    stops_run: bool = False  # Otherwise a run that needs the thing may still work.


def fatal(seen: str, fix: str) -> Finding:
    return Finding(seen, fix, stops_run=True)


@dataclass(frozen=True)
class Needs:
    config: Config
    machine: Machine
    trains: bool = True  # An evaluation has servers and no trainer.

    @property
    def gpu(self) -> bool:
        return bool(self.machine.gpus)

    @property
    def gpu_trainer(self) -> bool:
        return self.gpu and self.trains

    @property
    def sglang(self) -> bool:
        rollout = self.config.rollout
        return not rollout.replay and rollout.engine in (("sglang", "auto") if self.gpu else ("sglang",))

    @property
    def gpu_servers(self) -> bool:
        return self.gpu and self.sglang

    @property
    def shared_gpus(self) -> bool:
        return self.gpu_servers and self.trains and self.config.cluster.colocate

    @property
    def concurrency(self) -> int:
        return server_concurrency(self.config, self.gpu)

    @property
    def connections(self) -> int:
        """The requests that a worker has under way in a rollout."""
        config, rollout = self.config, self.config.rollout
        share = 1 if config.cluster.colocate or not self.trains else 2
        fitting = math.floor(config.cluster.nodes * len(self.machine.gpus) / share / rollout.tp)
        servers = (fitting or config.cluster.nodes) if rollout.servers == "auto" else rollout.servers
        return server_load(config, servers, self.concurrency, self.trains)
