"""How a model is split over ranks. `planning.layout.plan_layout` chooses and checks it. Imports no torch."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    tp: int
    pp: int
    cp: int
    ep: int
    dp: int
    stage_layers: tuple[int, ...]  # In the model's order; stage n is on pipeline rank n % pp.
    sequence_parallel: bool
    shard_multiple: int = 1  # Of the tokens that one rank's matrix products see.

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.cp * self.dp

    @property
    def vpp(self) -> int:
        return len(self.stage_layers) // self.pp

    @property
    def token_multiple(self) -> int:
        """A packed micro-batch is padded to a multiple of this, so that it splits evenly."""
        shards = self.cp * (self.tp if self.sequence_parallel else 1)
        return shards * math.lcm(2 if self.cp > 1 else 1, self.shard_multiple)

    def __str__(self) -> str:
        sizes = {"tp": self.tp, "pp": self.pp, "vpp": self.vpp, "cp": self.cp, "ep": self.ep}
        return ", ".join([*(f"{name} {size}" for name, size in sizes.items() if size > 1), f"dp {self.dp}"])
