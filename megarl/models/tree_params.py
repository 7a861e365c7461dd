"""What a micro-batch passes to every layer, besides its hidden states."""

from collections.abc import Callable
from dataclasses import dataclass, field

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megarl.models.attention.cpu import CpuPlan
from megarl.models.attention.pieces import PiecePlan
from megarl.models.attention.tree import SdpaBlock
from megarl.models.attention.varlen import VarlenPlan


@dataclass(frozen=True)
class ReplayedRoutes:
    """The experts that the sampler chose for this rank's tokens, and a count of where the routers disagree."""

    experts: dict[int, Tensor]  # For each layer with experts, by its index: [tokens, experts per token].
    rows: Tensor  # [tokens]: how many rows have each token. It is 0 for padding.
    counts: Tensor  # [2]: the routers add the routes that they would have chosen otherwise, and all their routes.


@dataclass(kw_only=True)
class TreeParams(PackedSeqParams):
    """What the layers need to know about a micro-batch's prefix tree.

    Megatron treats the micro-batch as one packed sequence, and passes this object to every attention module and
    router, also when it recomputes a layer.
    """

    rotation: Callable[[Tensor], Tensor]  # Applies RoPE to [tokens, heads, head_dim].
    plan: list[SdpaBlock] | VarlenPlan | CpuPlan = field(default_factory=list)  # Which keys each query sees.
    pieces: PiecePlan | None = None  # For a model with linear attention.
    routes: ReplayedRoutes | None = None
