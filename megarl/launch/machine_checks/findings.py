"""The input and the result of a machine check."""

import math
from dataclasses import dataclass

from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config
from megarl.planning.hardware import Machine, server_concurrency
from megarl.planning.server_sizing import server_load


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    seen: str  # What the check observed.
    fix: str = ""  # Empty if nothing is wrong.
    stops_run: bool = False  # If false, a problem is only a warning.


def fatal(seen: str, fix: str) -> Finding:
    """Return the finding for a problem that stops any run that needs the checked thing."""
    return Finding(seen, fix, stops_run=True)


@dataclass(frozen=True)
class RunNeeds:
    """What a run requires of a machine, from which each check decides whether it applies."""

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
        """Whether the run starts SGLang servers."""
        rollout = self.config.rollout
        return needs_engines(self.config) and rollout.engine in (("sglang", "auto") if self.gpu else ("sglang",))

    @property
    def gpu_servers(self) -> bool:
        return self.gpu and self.sglang

    @property
    def shared_gpus(self) -> bool:
        """Whether the trainer and the servers are colocated on the same GPUs."""
        return self.gpu_servers and self.trains and self.config.cluster.colocate

    @property
    def concurrency(self) -> int:
        """The most requests that one server may have in flight."""
        return server_concurrency(self.config, self.gpu)

    @property
    def connections(self) -> int:
        """The number of requests that one worker actually has in flight during a rollout."""
        config, rollout = self.config, self.config.rollout
        share = 1 if config.cluster.colocate or not self.trains else 2
        fitting = math.floor(config.cluster.nodes * len(self.machine.gpus) / share / rollout.tp)
        servers = (fitting or config.cluster.nodes) if rollout.servers == "auto" else rollout.servers
        return server_load(config, servers, self.concurrency, self.trains)
