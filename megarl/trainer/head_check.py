"""Compiling the output layer's kernels at the start of a run, and checking them against the torch form."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from megarl.core.errors import RunError
from megarl.core.records import Event, Notice
from megarl.planning.job import Job
from megarl.trainer.collectives import run_on_all_ranks
from megarl.trainer.head import Head
from megarl.trainer.logit_kernels import TORCH_KERNELS, LogitKernels, compiled_kernels

_POSITIONS, _HIDDEN = 300, 64
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.01}


def check_head(job: Job, device: torch.device, report: Callable[[Event], None]) -> None:
    """Raise RunError on every rank unless the compiled kernels, if the run uses them, are right on every device."""
    if not job.kernels.compiled_head:
        return
    shard, dtype = math.ceil(job.model.architecture.vocabulary / job.layout.tp), getattr(torch, job.dtype)

    def check() -> None:
        try:
            error = kernel_error(compiled_kernels(), shard, job.loss_temperature, dtype, device)
            reason = "" if error < _TOLERANCES[dtype] else f"it is {error:.2%} off the torch form"
        except Exception as failure:  # The compiler can fail in any way.
            reason = f"{type(failure).__name__}: {str(failure).strip()}".partition("\n")[0]
        if reason:
            raise RunError(f"The compiled output layer failed its start-up check ({reason}). Set model.head=torch.")

    run_on_all_ranks(check)
    report(Notice("the output layer runs on compiled kernels"))


def kernel_error(
    kernels: LogitKernels, vocabulary: int, temperature: float, dtype: torch.dtype, device: torch.device
) -> float:
    """Return the largest relative error of the log-probs, the entropies and the gradients, with and without entropy."""
    generator = torch.Generator().manual_seed(0)
    shapes = (_POSITIONS, _HIDDEN), (vocabulary, _HIDDEN), (2, _POSITIONS)
    hidden, weight, scales = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    inputs = (hidden * temperature / 3).to(dtype).requires_grad_(), weight.to(dtype).requires_grad_()
    targets = torch.randint(vocabulary, (_POSITIONS,), generator=generator).to(device)

    def results(kernels: LogitKernels) -> list[Tensor]:
        logprobs, entropy = Head(vocabulary, temperature, _POSITIONS, kernels=kernels)(*inputs, targets)
        losses = logprobs @ scales[0], logprobs @ scales[0] + entropy @ scales[1]
        grads = [grad for loss in losses for grad in torch.autograd.grad(loss, inputs, retain_graph=True)]
        return [result.detach().float() for result in (logprobs, entropy, *grads)]

    pairs = zip(results(kernels), results(TORCH_KERNELS), strict=True)
    return torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs]).max().item()
