"""The transport of a LoRA run whose engines take adapters: a small folder that each of them loads."""

import shutil
import uuid
from pathlib import Path

from torch import Tensor

from megarl.checkpoint.peft_files import write_for_engine
from megarl.core.errors import RunError
from megarl.core.files import explain_write_error
from megarl.engines.pool import EnginePool
from megarl.models.megatron_model import Model
from megarl.models.weight_map import Weight
from megarl.planning.job import Job
from megarl.trainer.collectives import run_on_all_ranks, wait_for_rank_zero
from megarl.trainer.gather import gather_adapters


class AdapterTransport:
    """Rank 0 gathers the adapters and writes them into the run's folder, which every node can read."""

    def __init__(self, job: Job, engines: EnginePool, policy: Model) -> None:
        self._job, self._engines, self._policy = job, engines, policy

    def connect(self) -> None:
        """Do nothing, since files need no connection."""

    def send(self, version: int) -> None:
        factors = run_on_all_ranks(gather_adapters, self._policy)
        wait_for_rank_zero(lambda: self._engines.load_adapter(self._write(factors), version))

    def _write(self, factors: dict[Weight, Tensor]) -> Path:
        job, parent = self._job, self._job.folder.served_adapters.resolve()
        assert job.lora
        shutil.rmtree(parent, ignore_errors=True)
        folder = parent / uuid.uuid4().hex  # Another node's NFS client may have cached what an old name held.
        try:
            folder.mkdir(parents=True)
            write_for_engine(folder, job.model.architecture, job.lora, factors.__getitem__, job.engine)
        except OSError as error:
            raise RunError(explain_write_error(folder, error)) from error
        return folder
