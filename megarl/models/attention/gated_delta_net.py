"""Gated delta-net over a prefix tree, as the `self_attention` of a Megatron layer.

Megatron's own module starts every packed sequence from an empty state, so it cannot share a prefix.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from megarl.models.attention.delta_rule import DeltaRule, tree_delta_rule
from megarl.models.attention.pieces import PiecePlan
from megarl.models.attention.projections import Projections, ReplicatedLinear
from megarl.models.blocks.gated_delta_net import GatedDeltaNet
from megarl.models.norm import RMSNorm
from megarl.models.tree_params import TreeParams
from megarl.platform.delta_rule import DeltaInputs


class TreeGatedDeltaNet(torch.nn.Module):
    """Tensor parallelism splits the heads. Context-parallel ranks swap tokens for heads, as a state needs them all."""

    def __init__(self, config: Any, block: GatedDeltaNet, rule: DeltaRule, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._block, self._rule, self._tp, self._cp = block, rule, pg_collection.tp, pg_collection.cp
        self._projections = build = Projections(config, self._tp)
        self._widths = block.shard_widths(self._tp.size())  # Of this rank's queries, keys and values.
        hidden, values = config.hidden_size, block.qkv_widths[2]

        def parameter(*shape: int, **marks: Any) -> torch.nn.Parameter:
            vars(made := torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))).update(marks)
            return made

        self.in_proj = build.column_parallel(hidden, sum(block.qkv_widths) + values)
        # Without the mark, the gradient norm would count only the first rank's shard.
        self.conv_weight = parameter(sum(self._widths), block.window, tensor_model_parallel=True)
        self.rate_proj = ReplicatedLinear(hidden, 2 * block.heads, config)
        self.A_log = parameter(block.heads, sequence_parallel=config.sequence_parallel)
        self.dt_bias = parameter(block.heads, sequence_parallel=config.sequence_parallel)
        self.out_norm = RMSNorm(config, block.value_dim, config.layernorm_epsilon)
        vars(self.out_norm.weight)["sum_gradients_across_tp_domain"] = True  # Each rank applies it to its own heads.
        self.out_proj = build.row_parallel(values, hidden)

    def forward(self, hidden: Tensor, *, packed_seq_params: TreeParams, **_: Any) -> tuple[Tensor, None]:
        """Return the output and no bias. `hidden` and the output are [this rank's tokens, 1, hidden]."""
        block, plan = self._block, packed_seq_params.pieces
        assert plan
        qkv, gate = self.in_proj(hidden)[0][:, 0].split([sum(self._widths), self._widths[2]], -1)
        query, key, value = self._convolve(self._to_own_heads(qkv, self._widths), plan)
        rates = self._rates(hidden)
        decay, rate = self._to_own_heads(rates, [rates.shape[1] // 2] * 2).index_select(0, plan.order).chunk(2, 1)
        query, key = (part.unflatten(1, (-1, block.key_dim)) for part in (query, key))
        inputs = DeltaInputs(query, key, value.unflatten(1, (-1, block.value_dim)), decay, rate)
        output = tree_delta_rule(self._rule, inputs, plan.levels).index_select(0, plan.inverse)
        output = self.out_norm(self._to_own_tokens(output)).flatten(1) * F.silu(gate)
        return self.out_proj(output[:, None])[0], None

    def _rates(self, hidden: Tensor) -> Tensor:
        """Return the decays and then the rates of this TP rank's heads, [tokens, 2 * heads], in float32."""
        rate, interval = self.rate_proj(hidden)[0][:, 0].float().chunk(2, 1)
        decay = -self.A_log.float().exp() * F.softplus(interval + self.dt_bias)
        both = self._projections.share_with_all_heads(torch.stack([decay, rate.sigmoid()], 1))
        return both.chunk(self._tp.size(), 2)[self._tp.rank()].flatten(1)

    def _convolve(self, qkv: Tensor, plan: PiecePlan) -> list[Tensor]:
        """Convolve each token with its ancestors. Return the queries, keys and values in the order of `plan.levels`."""
        parts = [part.chunk(self._cp.size())[self._cp.rank()] for part in self.conv_weight.split(self._widths)]
        windows = qkv.index_select(0, plan.windows).index_fill_(0, plan.above_root, 0)
        mixed = F.conv1d(windows.T[None], torch.cat(parts)[:, None], groups=windows.shape[1])[0].T
        return list(F.silu(mixed.index_select(0, plan.outputs)).split_with_sizes(list(map(len, parts)), 1))

    def _to_own_heads(self, values: Tensor, widths: list[int]) -> Tensor:
        """Swap [this rank's tokens, channels] for all tokens, with this rank's share of each of the `widths`."""
        if (ranks := self._cp.size()) == 1:
            return values
        parts = [part.unflatten(1, (ranks, -1)).transpose(0, 1) for part in values.split_with_sizes(widths, 1)]
        swapped: Tensor = tensor_parallel.all_to_all(self._cp, torch.cat(parts, 2).flatten(0, 1))
        return swapped

    def _to_own_tokens(self, heads: Tensor) -> Tensor:
        """Swap [all tokens, this rank's heads, value_dim] back for all heads of this rank's tokens."""
        if (ranks := self._cp.size()) == 1:
            return heads
        swapped: Tensor = tensor_parallel.all_to_all(self._cp, heads).unflatten(0, (ranks, -1))
        return swapped.transpose(0, 1).flatten(1, 2)
