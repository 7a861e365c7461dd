"""The output layer: log-probs and entropies from hidden states, without ever holding all the logits."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.platform.accumulation import add_matmul, can_output_float32
from megarl.trainer.logit_kernels import TORCH_KERNELS, LogitKernels


@dataclass(frozen=True)
class Head:
    """Computes the logits of a chunk of positions at a time, over a vocabulary that may be sharded."""

    vocabulary: int  # Without padding.
    temperature: float
    chunk: int  # Positions whose logits exist at the same time.
    group: dist.ProcessGroup | None = None  # The tensor-parallel ranks, which shard the vocabulary.
    kernels: LogitKernels = TORCH_KERNELS

    def __call__(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the targets' log-probs and the entropies, both [positions] and in at least float32.

        `hidden` is [positions, hidden], `weight` is this rank's [vocabulary shard, hidden] and `targets` is
        [positions]. The gradient of `hidden` is this shard's part, which the caller must sum over the group. That of
        `weight` is added to its `main_grad`, if Megatron has given it one.
        With `kept`, [positions, width] and padded with -1, each distribution is over those ids alone.
        """
        result: tuple[Tensor, Tensor] = _LogProbs.apply(hidden, weight, targets, kept, self)
        return result

    def first_id(self, weight: Tensor) -> int:
        """Return the first token id of this rank's vocabulary shard."""
        return self.group.rank() * len(weight) if self.group else 0

    def logits(self, hidden: Tensor, weight: Tensor, kept: Tensor | None, part: slice) -> Tensor:
        """Return this shard's logits at some positions, [positions, vocabulary shard], before the temperature."""
        if can_output_float32(hidden):
            logits = torch.mm(hidden[part], weight.T, out_dtype=torch.float32)
        else:
            logits = (hidden[part] @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32))
        # Padded vocabulary entries get no probability. With -inf, the entropy would be 0 * inf.
        impossible = -1e9 * self.temperature
        logits[:, max(self.vocabulary - self.first_id(weight), 0) :] = impossible
        if kept is not None:
            columns = kept[part].long() - self.first_id(weight)
            is_local = (kept[part] >= 0) & (columns >= 0) & (columns < len(weight))
            columns = columns.where(is_local, 0)  # The others' ids all point at column 0.
            values = logits.gather(1, columns).where(is_local, impossible)
            logits.fill_(impossible).scatter_reduce_(1, columns, values, "amax")
        return logits

    def all_reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """All-reduce a tensor in place over the vocabulary shards, and return it."""
        if self.group and self.group.size() > 1 and tensor.numel():
            dist.all_reduce(tensor, operation, self.group)
        return tensor

    def chunks(self, positions: int) -> list[slice]:
        """Return the slices of positions that are computed together. Only the first may be short."""
        return [slice(max(stop - self.chunk, 0), stop) for stop in range(positions, 0, -self.chunk)][::-1]


class _LogProbs(torch.autograd.Function):
    """Keeps the last chunk's logits for the backward pass, which starts with that chunk and recomputes the others."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kept: Tensor | None, head: Head
    ) -> tuple[Tensor, Tensor]:
        columns = targets - head.first_id(weight)
        is_local = (columns >= 0) & (columns < len(weight))
        columns = columns.where(is_local, -1)[:, None]
        sums = hidden.new_empty(len(hidden), 4, dtype=torch.promote_types(hidden.dtype, torch.float32))
        ctx.last_logits = []
        for part in head.chunks(len(hidden)):
            ctx.last_logits.clear()  # Free a chunk's logits before the next are allocated.
            ctx.last_logits.append(head.logits(hidden, weight, kept, part))
            sums[part] = head.kernels.sums(ctx.last_logits[0], columns[part], head.temperature)
        # The shards are combined once for all chunks, after rescaling each one's sums to the global maximum.
        local_max, total, weighted, chosen = sums.T
        max_logit = head.all_reduce(local_max.clone(), dist.ReduceOp.MAX)
        shift = local_max - max_logit
        rescaled = total * shift.exp(), (weighted + shift * total) * shift.exp(), (chosen + shift) * is_local
        total, weighted, chosen = head.all_reduce(torch.stack(rescaled))
        entropy = total.log() - weighted / total
        ctx.save_for_backward(hidden, weight, columns, entropy, total.log() + max_logit, kept)
        ctx.head, ctx.parameter = head, weight  # A saved tensor may come back without its attributes.
        ctx.set_materialize_grads(False)  # Without an entropy bonus, its term is skipped.
        return chosen - total.log(), entropy

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, entropy, log_total, kept = ctx.saved_tensors
        head, has_entropy = ctx.head, entropy_grad is not None
        grads = logprob_grad, torch.zeros_like(entropy) if entropy_grad is None else entropy_grad
        terms = torch.stack([log_total, entropy, *(grad / head.temperature for grad in grads)], 1)

        hidden_grad, weight_grad = torch.empty_like(hidden), getattr(ctx.parameter, "main_grad", None)
        if weight_grad is None and ctx.needs_input_grad[1]:
            weight_grad = torch.zeros_like(weight, dtype=entropy.dtype)
        for part in reversed(head.chunks(len(hidden))):
            logits = ctx.last_logits.pop() if ctx.last_logits else head.logits(hidden, weight, kept, part)
            grad = head.kernels.gradient(
                logits, columns[part], terms[part], head.temperature, has_entropy, hidden.dtype
            )
            del logits
            hidden_grad[part] = grad @ weight
            if weight_grad is not None:  # LoRA freezes the weight.
                add_matmul(weight_grad, grad.T, hidden[part])
            del grad  # Free it before the next chunk's logits are allocated.
        return hidden_grad, _for_autograd(ctx.parameter, weight_grad), None, None, None


def _for_autograd(weight: Any, grad: Tensor | None) -> Tensor | None:
    """Return what the backward pass gives as the weight's gradient."""
    if not hasattr(weight, "main_grad"):
        return None if grad is None else grad.to(weight.dtype)
    # Megatron starts the weight's reduction when autograd has a gradient for it. These zeros take no memory.
    weight.grad_added_to_main_grad = True
    return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
