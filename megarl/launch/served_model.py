"""Giving engines a model that they can load where no trainer pushes the weights."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from megarl.core.records import Notice
from megarl.launch.served_base import serving_base
from megarl.planning.job import Job


@contextmanager
def servable(job: Job, report: Callable[[Notice], None]) -> Iterator[tuple[Job, Path | None]]:
    """Yield the job with a model that engines can load, and the folder of any adapter that they must then be given."""
    with tempfile.TemporaryDirectory(dir=job.folder.path) as scratch, serving_base(job, report):
        if job.served_lora:
            _write_adapter(job, Path(scratch))
            yield job, Path(scratch).resolve()
        elif job.model.is_servable:
            yield job, None
        else:
            from megarl.checkpoint.convert import as_hf

            yield replace(job, model=as_hf(job.model, Path(scratch) / "hf")), None


def _write_adapter(job: Job, folder: Path) -> None:
    """Write the adapters of model.path for the engines to load."""
    from megarl.checkpoint.peft_files import write_for_engine
    from megarl.checkpoint.weights import open_adapter_reader, read_whole

    model, adapter = job.model.architecture, job.model.adapter
    assert adapter
    write_for_engine(folder, model, adapter.lora, partial(read_whole, open_adapter_reader(adapter, model)), job.engine)
