"""Log-probs and entropy from hidden states, a chunk of positions at a time, over a split vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Head:
    vocabulary: int  # Without padding.
    temperature: float
    chunk: int
    group: dist.ProcessGroup | None = None  # The ranks that split the vocabulary.

    def __call__(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Both results are [positions] in at least float32. The hidden states' gradient is this rank's share."""
        result: tuple[Tensor, Tensor] = _LogProbs.apply(hidden, weight, targets, self)
        return result

    def first_id(self, weight: Tensor) -> int:
        return self.group.rank() * len(weight) if self.group else 0

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        logits = (hidden @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32))
        if self.temperature != 1:
            logits /= self.temperature
        # Padding gets no probability. Not -inf, which the entropy would multiply by zero.
        logits[:, max(self.vocabulary - self.first_id(weight), 0) :] = -1e9
        return logits

    def reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group and self.group.size() > 1:
            dist.all_reduce(tensor, operation, self.group)
        return tensor


class _LogProbs(torch.autograd.Function):
    """Keeps no logits: the backward pass computes each chunk's again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
        columns = targets - head.first_id(weight)
        is_mine = (columns >= 0) & (columns < len(weight))
        columns = columns.where(is_mine, 0)[:, None]
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        logprobs, entropy, log_total = (hidden.new_empty(len(hidden), dtype=dtype) for _ in range(3))
        for start in range(0, len(hidden), head.chunk):
            part = slice(start, start + head.chunk)
            logits = head.logits(hidden[part], weight)
            largest = head.reduce(logits.amax(-1), dist.ReduceOp.MAX)
            logits -= largest[:, None]
            chosen = logits.gather(1, columns[part])[:, 0] * is_mine[part]
            masses = logits.exp()
            total, weighted, chosen = head.reduce(torch.stack([masses.sum(-1), masses.mul_(logits).sum(-1), chosen]))
            logprobs[part] = chosen - total.log()
            entropy[part] = total.log() - weighted / total
            log_total[part] = total.log() + largest
        ctx.save_for_backward(hidden, weight, columns, is_mine, entropy, log_total)
        ctx.head = head
        ctx.set_materialize_grads(False)  # Without an entropy bonus, its term is skipped.
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, is_mine, entropy, log_total = ctx.saved_tensors
        head = ctx.head
        hidden_grad, weight_grad = torch.empty_like(hidden), torch.zeros_like(weight, dtype=entropy.dtype)
        for start in range(0, len(hidden), head.chunk):
            part = slice(start, start + head.chunk)
            logprobs = head.logits(hidden[part], weight).sub_(log_total[part, None])
            scale = logprob_grad[part, None] / head.temperature
            if entropy_grad is None:
                grad = logprobs.exp_().mul_(-scale)
            else:  # d entropy / d logit = -p (log p + entropy)
                grad = logprobs.exp().neg_()
                grad *= logprobs.add_(entropy[part, None]).mul_(entropy_grad[part, None] / head.temperature).add_(scale)
            grad = grad.scatter_add_(1, columns[part], scale * is_mine[part, None]).to(hidden.dtype)
            hidden_grad[part] = grad @ weight
            if grad.dtype == weight_grad.dtype:
                weight_grad.addmm_(grad.T, hidden[part])
            else:
                weight_grad += grad.T @ hidden[part]
        return hidden_grad, weight_grad.to(weight.dtype), None, None
