"""The output layer: log-probs and entropies from hidden states, without ever holding all the logits."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Head:
    """Computes the logits of a chunk of positions at a time, over a vocabulary that may be sharded."""

    vocabulary: int  # Without padding.
    temperature: float
    chunk: int  # Positions whose logits exist at the same time.
    group: dist.ProcessGroup | None = None  # The tensor-parallel ranks, which shard the vocabulary.
    has_mixed_matmul: bool = True  # Whether a bfloat16 matmul can output float32, as from compute capability 8.0.

    def __call__(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the targets' log-probs and the entropies, both [positions] and in at least float32.

        `hidden` is [positions, hidden], `weight` is this rank's [vocabulary shard, hidden] and `targets` is
        [positions]. The gradient of `hidden` is this shard's part, which the caller must sum over the group.
        With `kept`, [positions, width] and padded with -1, each distribution is over those ids alone.
        """
        result: tuple[Tensor, Tensor] = _LogProbs.apply(hidden, weight, targets, kept, self)
        return result

    def first_id(self, weight: Tensor) -> int:
        """Return the first token id of this rank's vocabulary shard."""
        return self.group.rank() * len(weight) if self.group else 0

    def logits(self, hidden: Tensor, weight: Tensor, kept: Tensor | None = None) -> Tensor:
        """Return this shard's logits, [positions, vocabulary shard], divided by the temperature."""
        if self.can_output_float32(hidden):
            logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        else:
            logits = (hidden @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32))
        if self.temperature != 1:
            logits /= self.temperature
        # Padded vocabulary entries get no probability. With -inf, the entropy would be 0 * inf.
        logits[:, max(self.vocabulary - self.first_id(weight), 0) :] = -1e9
        if kept is not None:
            columns = kept.long() - self.first_id(weight)
            is_local = (kept >= 0) & (columns >= 0) & (columns < len(weight))
            columns = columns.where(is_local, 0)
            values = logits.gather(1, columns).where(is_local, -1e9)
            logits.fill_(-1e9).scatter_reduce_(1, columns, values, "amax")  # The others' ids all point at column 0.
        return logits

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """Add `left @ right` to `total` in place.

        `left` is [m, k] and `right` is [k, n]. `total` is [m, n], and may have a wider dtype.
        """
        if left.dtype == total.dtype:
            total.addmm_(left, right)
        elif self.can_output_float32(left):
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            total += left @ right

    def can_output_float32(self, operand: Tensor) -> bool:
        """Return whether a matmul of `operand` can output float32 directly.

        cuBLAS accumulates in float32 anyway, and can skip the rounding. torch has no such kernel for a CPU.
        """
        return self.has_mixed_matmul and operand.is_cuda and operand.dtype == torch.bfloat16

    def all_reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """All-reduce a tensor in place over the vocabulary shards, and return it."""
        if self.group and self.group.size() > 1 and tensor.numel():
            dist.all_reduce(tensor, operation, self.group)
        return tensor

    def chunks(self, positions: int) -> list[slice]:
        """Return the slices of positions that are computed together."""
        return [slice(start, start + self.chunk) for start in range(0, positions, self.chunk)]


class _LogProbs(torch.autograd.Function):
    """Computes log-probs and entropies without saving the logits, which the backward pass recomputes."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kept: Tensor | None, head: Head
    ) -> tuple[Tensor, Tensor]:
        columns = targets - head.first_id(weight)
        is_local = (columns >= 0) & (columns < len(weight))
        columns = columns.where(is_local, 0)[:, None]
        sums = hidden.new_empty(4, len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
        for part in head.chunks(len(hidden)):
            sums[:, part] = _shard_sums(head.logits(hidden[part], weight, _rows_of(kept, part)), columns[part])
        # The shards are combined once for all chunks, after rescaling each one's sums to the global maximum.
        local_max, total, weighted, chosen = sums
        max_logit = head.all_reduce(local_max.clone(), dist.ReduceOp.MAX)
        shift = local_max - max_logit
        rescaled = total * shift.exp(), (weighted + shift * total) * shift.exp(), (chosen + shift) * is_local
        total, weighted, chosen = head.all_reduce(torch.stack(rescaled))
        entropy = total.log() - weighted / total
        ctx.save_for_backward(hidden, weight, columns, is_local, entropy, total.log() + max_logit, kept)
        ctx.head = head
        ctx.set_materialize_grads(False)  # Without an entropy bonus, its term is skipped.
        return chosen - total.log(), entropy

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, is_local, entropy, log_total, kept = ctx.saved_tensors
        head = ctx.head

        def logit_grad(part: slice) -> Tensor:
            logprobs: Tensor = head.logits(hidden[part], weight, _rows_of(kept, part)).sub_(log_total[part, None])
            scale = logprob_grad[part, None] / head.temperature
            if entropy_grad is None:
                grad = logprobs.exp_().mul_(-scale)
            else:  # d entropy / d logit = -p (log p + entropy)
                slope = -entropy_grad[part, None] / head.temperature
                grad = logprobs.exp().mul_(logprobs.add_(entropy[part, None]).mul_(slope).sub_(scale))
            return grad.scatter_add_(1, columns[part], scale * is_local[part, None])

        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=entropy.dtype) if ctx.needs_input_grad[1] else None  # Not in LoRA.
        for part in head.chunks(len(hidden)):
            grad = logit_grad(part).to(hidden.dtype)
            hidden_grad[part] = grad @ weight
            if weight_grad is not None:
                head.add_matmul(weight_grad, grad.T, hidden[part])
            del grad  # Free it before the next chunk's logits are allocated.
        return hidden_grad, None if weight_grad is None else weight_grad.to(weight.dtype), None, None, None


def _rows_of(kept: Tensor | None, part: slice) -> Tensor | None:
    return None if kept is None else kept[part]


def _shard_sums(logits: Tensor, columns: Tensor) -> Tensor:
    """Return [4, positions]: the maximum logit, sum(exp(x)), sum(x exp(x)) and the target's x.

    x is a logit minus that maximum. `logits` is overwritten.
    """
    max_logit = logits.amax(-1)
    logits -= max_logit[:, None]
    exps = logits.exp()
    return torch.stack([max_logit, exps.sum(-1), exps.mul_(logits).sum(-1), logits.gather(1, columns)[:, 0]])
