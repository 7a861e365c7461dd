"""How a model is split over ranks. `planning.layout.plan_layout` chooses and checks it. Imports no torch."""

import math
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Layout:
    """The sizes of tensor, pipeline, context, expert and data parallelism, and the layers of each stage."""

    tp: int
    pp: int
    cp: int
    ep: int
    dp: int
    stage_layers: tuple[int, ...]  # Layers in each virtual stage. Stage n is on pipeline rank n % pp.
    sequence_parallel: bool
    shard_multiple: int = 1  # The tokens in one rank's matmuls must be a multiple of this, for FP8.

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.cp * self.dp

    @property
    def vpp(self) -> int:
        """The virtual pipeline stages on each rank."""
        return len(self.stage_layers) // self.pp

    @property
    def token_multiple(self) -> int:
        """The multiple to which a packed micro-batch is padded, so that it splits evenly over the ranks."""
        shards = self.cp * (self.tp if self.sequence_parallel else 1)
        return shards * math.lcm(2 if self.cp > 1 else 1, self.shard_multiple)

    def chunk_layers(self, pipeline_rank: int) -> list[slice]:
        """Return which of the model's layers are in each virtual stage of a pipeline rank."""
        starts = [0, *accumulate(self.stage_layers)]
        return [slice(starts[n], starts[n + 1]) for n in range(pipeline_rank, len(self.stage_layers), self.pp)]

    def __str__(self) -> str:
        sizes = {"tp": self.tp, "pp": self.pp, "vpp": self.vpp, "cp": self.cp, "ep": self.ep}
        return ", ".join([*(f"{name} {size}" for name, size in sizes.items() if size > 1), f"dp {self.dp}"])
