"""Choosing the FlashAttention kernel at the start of a run."""

from collections.abc import Callable

import torch
from torch.nn import attention

from megarl.core.errors import RunError
from megarl.core.records import Event, Notice
from megarl.models.attention.varlen_check import check_varlen_attention
from megarl.planning.job import Job
from megarl.trainer.collectives import failure_of, run_on_all_ranks


def choose_attention_kernel(job: Job, device: torch.device, report: Callable[[Event], None]) -> None:
    """Activate the fastest allowed FlashAttention version that passes a numerical check on every rank.

    Tree attention calls two torch operators. They run FlashAttention-2 unless FlashAttention-4 is activated.
    """
    if not job.kernels.varlen_attention:
        return

    def check(name: str) -> None:
        try:
            if name == "FlashAttention-4":
                attention.activate_flash_attention_impl("FA4")
            check_varlen_attention(job.model.architecture, device)
        except Exception as error:  # FlashAttention-4 compiles at its first use, and can fail in any way.
            reason = str(error).strip().partition("\n")[0]
            raise RunError(f"{name} failed its start-up check ({type(error).__name__}: {reason}).") from error

    advice = "Set model.attention=sdpa."
    if job.kernels.flash_attention_4:
        if not (failure := failure_of(lambda: check("FlashAttention-4"))):
            report(Notice("attention runs on FlashAttention-4"))
            return
        if job.config.model.attention == "fa4":
            raise RunError(f"{failure} Set model.attention=auto.")
        if attention.current_flash_attention_impl():
            attention.restore_flash_attention_impl()
        report(Notice(f"{failure} FlashAttention-2 is slower; model.attention=fa2 chooses it.", warning=True))
        advice = "The first check may have corrupted the CUDA context. Set model.attention=fa2 or model.attention=sdpa."
    try:
        run_on_all_ranks(lambda: check("FlashAttention-2"))
    except RunError as error:
        raise RunError(f"{error} {advice}") from error
    report(Notice("attention runs on FlashAttention-2"))
