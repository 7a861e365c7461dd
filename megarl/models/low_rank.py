"""The update that adapters make to a part of a Megatron weight, as one pair of factors."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.core.seeds import derive_seed
from megarl.models.lora import Adapter, rows_of_b
from megarl.models.weight_map import Weight


class LowRankUpdate:
    """Joins the adapters of one weight, such as those of its queries, keys and values, for some ranges of it."""

    def __init__(
        self, base: Weight, adapters: tuple[Adapter, ...], scale: float, parts: list[range], device: torch.device
    ) -> None:
        """`parts` are ranges along the dimension that tensor parallelism splits."""
        self.scale, self._columns, self._rows = scale, slice(None), None
        if base.split == "columns":
            self._columns = slice(parts[0].start, parts[0].stop)
        elif base.expert is None:  # An expert is whole, and has one adapter.
            self._rows = torch.tensor(rows_of_b(base, adapters, parts)).to(device)

    def factors(self, every_a: Sequence[Tensor], every_b: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the A and the B whose product is the update, before scaling. Both are differentiable."""
        if self._rows is None:
            return every_a[0][:, self._columns], every_b[0]
        return torch.cat([*every_a]), F.pad(torch.block_diag(*every_b), (0, 0, 0, 1)).index_select(0, self._rows)

    @torch.no_grad()
    def merged(self, weight: Tensor, every_a: Sequence[Tensor], every_b: Sequence[Tensor]) -> Tensor:
        """Return a copy of the weight's part with the update added, in float32."""
        a, b = self.factors(every_a, every_b)
        return weight.to(torch.float32, copy=True).addmm_(b.float(), a.float(), alpha=self.scale)


def initial_a(weight: Weight, seed: int) -> Tensor:
    """Return a new A, with PEFT's distribution. It depends on the seed and its name, and not on the layout."""
    generator = torch.Generator().manual_seed(derive_seed(seed, weight.sources[0].hf_name))
    return (2 * torch.rand(weight.shape, generator=generator) - 1) / weight.shape[1] ** 0.5
