"""The tensors that are not trained, such as a vision tower's, and that every export carries over unchanged.

A Megatron folder, and a run's copy of the model's files, keep them as safetensors files in a subfolder.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from megarl.checkpoint.hf_files import HfReader, finish_shards, write_shards
from megarl.checkpoint.model_folder import ModelFolder

_CARRIED = "carried"


def carried_tensors(source: ModelFolder) -> Iterator[tuple[str, Tensor]]:
    """Yield a folder's carried tensors under their original names, one at a time."""
    if not source.is_megatron:
        if source.architecture.files.carried:
            yield from HfReader(source.path, source.architecture).carried()
        return
    for path in sorted((source.path / _CARRIED).glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def store_carried(source: ModelFolder, destination: Path) -> None:
    """Put the source's carried tensors, if it has any, into a Megatron folder."""
    (folder := destination / _CARRIED).mkdir()
    if source.is_megatron:
        for path in (source.path / _CARRIED).glob("*.safetensors"):
            shutil.copyfile(path, folder / path.name)
    else:
        finish_shards(folder, write_shards(folder, carried_tensors(source), writer=0))
    if not any(folder.iterdir()):
        folder.rmdir()
