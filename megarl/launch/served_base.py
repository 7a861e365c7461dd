"""Giving engines that hold adapters a base model that they can load."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megarl.core.records import Notice
from megarl.planning.job import Job


@contextmanager
def serving_base(job: Job, report: Callable[[Notice], None]) -> Iterator[None]:
    """Convert the base model if the engines need that, and remove all that was written for them after the block."""
    served = job.folder.served_base.parent
    shutil.rmtree(served, ignore_errors=True)  # What a killed run left.
    try:
        if job.served_lora and not job.model.base.is_servable:
            from megarl.checkpoint.convert import as_hf

            report(Notice("converting the base model to Hugging Face format, for the engines"))
            as_hf(job.model.base, job.folder.served_base)
        yield
    finally:
        shutil.rmtree(served, ignore_errors=True)


def adapter_notices(job: Job) -> list[Notice]:
    """Return what a user should know about how the job's adapters are used."""
    notices, config = [], job.config
    if reason := job.why_merged:
        rounding = ", which rounds small updates away" if job.dtype != "float32" else ""
        text = f"{reason}, so the engines get whole weights with the adapters merged in{rounding}"
        notices.append(Notice(text, warning=bool(rounding)))
    if job.model.adapter and job.placement.ranks:
        if not job.lora:
            notices.append(Notice("the adapters of model.path are merged into its weights, which are all trained"))
        elif config.algorithm.has_reference and not config.reference.path:
            notices.append(Notice("the reference is the base model. For one with its adapters, set reference.path"))
    return notices
