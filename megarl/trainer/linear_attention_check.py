"""Checking fla's kernel against the torch form at the start of a run."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.core.errors import RunError
from megarl.core.records import Event, Notice
from megarl.models.attention import delta_rule
from megarl.models.attention.pieces import cut_into_pieces, plan_pieces
from megarl.models.blocks.gated_delta_net import GatedDeltaNet
from megarl.planning.job import Job
from megarl.platform.delta_rule import DeltaInputs
from megarl.platform.device import to_device
from megarl.trainer.collectives import run_on_all_ranks

# A root of several chunks, a branch within a chunk, a branch of one token off that, and a second root.
_SEGMENTS = [(0, np.r_[:200]), (200, np.r_[:70, 200:290]), (290, np.r_[:70, 200:202, 290]), (291, np.r_[291:320])]
_TOKENS, _TOLERANCE = 320, 0.03


def check_linear_attention(job: Job, device: torch.device, report: Callable[[Event], None]) -> None:
    """Raise RunError on every rank unless fla's kernel, if the run uses it, is right on every GPU."""
    if not job.kernels.fla or not (block := job.model.architecture.linear_attention):
        return

    def check() -> None:
        try:
            error = kernel_error(block, job.layout.tp * job.layout.cp, device)
            reason = "" if error < _TOLERANCE else f"it is {error:.0%} off the torch form on this GPU"
        except Exception as failure:  # Triton compiles at its first use, and can fail in any way.
            reason = f"{type(failure).__name__}: {str(failure).strip()}".partition("\n")[0]
        if reason:
            raise RunError(f"fla's kernel failed its start-up check ({reason}). Set model.linear_attention=torch.")

    run_on_all_ranks(check)
    report(Notice("linear attention runs on flash-linear-attention"))


def kernel_error(block: GatedDeltaNet, shards: int, device: torch.device) -> float:
    """Return the largest relative error of the kernel's output and gradients, on a rank's share of the heads."""
    generator = torch.Generator().manual_seed(0)

    def random(heads: int, *channels: int) -> Tensor:
        return torch.randn(_TOKENS, heads // shards, *channels, generator=generator).to(device)

    query, key = (random(block.key_heads, block.key_dim).bfloat16() for _ in range(2))
    value, grad = (random(block.heads, block.value_dim).bfloat16() for _ in range(2))
    # The decay is slow, so that a state that was lost at a branch would show.
    inputs = query, key, value, -0.02 * F.softplus(random(block.heads)), random(block.heads).sigmoid()
    upload = partial(to_device, device=device)
    levels = plan_pieces(cut_into_pieces(_SEGMENTS), np.arange(_TOKENS), block.window, upload).levels

    def results(rule: delta_rule.DeltaRule) -> list[Tensor]:
        leaves = DeltaInputs(*(tensor.detach().requires_grad_() for tensor in inputs))
        output = delta_rule.tree_delta_rule(rule, leaves, levels)
        return [result.float() for result in (output, *torch.autograd.grad(output, leaves, grad))]

    pairs = zip(results(delta_rule.fla_delta_rule), results(delta_rule.torch_delta_rule), strict=True)
    return torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs]).max().item()
