"""Reading parts of weights from Hugging Face safetensors files, and writing such files one shard at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megarl.checkpoint.hf_index import INDEX, SINGLE_FILE, locate_tensors
from megarl.core.errors import UserError
from megarl.core.files import write_json
from megarl.models.architecture import Architecture
from megarl.models.weight_map import HfRows, Weight
from megarl.models.weight_table import HF_EMBEDDING, HF_HEAD

NamedTensors = Iterable[tuple[str, Tensor]]
Shard = tuple[str, dict[str, int]]  # A file's name, and the bytes of each tensor in it.
SHARD_BYTES = 2_000_000_000


class HfReader:
    """Reads Megatron weights, or parts of them, from a Hugging Face folder. See `weights.Reader`."""

    def __init__(self, folder: Path, model: Architecture) -> None:
        self._locations = locate_tensors(folder, model)
        self._files: dict[Path, Any] = {}
        if model.tied and HF_HEAD in self._locations:
            rows = min(model.vocabulary, 64)
            if not torch.equal(self._slice(HfRows(HF_HEAD, 0, rows)), self._slice(HfRows(HF_EMBEDDING, 0, rows))):
                raise UserError(
                    f"{folder}: config.json ties the output layer to the embedding, but {HF_HEAD} differs from it. "
                    "Set tie_word_embeddings to false there."
                )

    def dtype(self, weight: Weight) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self._locations[weight.sources[0].hf_name].dtype)
        return dtype

    def read(self, weight: Weight, part: range) -> Tensor:
        if weight.split == "columns":
            return self._slice(weight.sources[0], slice(part.start, part.stop))
        pieces = [self._slice(source) for source in weight.sources_of(part)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _slice(self, source: HfRows, *columns: slice) -> Tensor:
        location = self._locations[source.hf_name]
        if location.file not in self._files:
            self._files[location.file] = safe_open(location.file, "pt")
        stored = self._files[location.file].get_slice(location.stored_name)
        start = location.first_row + source.start
        expert = () if location.expert is None else (location.expert,)
        tensor: Tensor = stored[(*expert, slice(start, start + source.rows), *columns)]
        return tensor


def buckets(tensors: NamedTensors, limit: float) -> Iterator[dict[str, Tensor]]:
    """Yield consecutive tensors in buckets of at most `limit` bytes. A larger tensor gets a bucket of its own.

    Each bucket is emptied when the next is requested, so that two are never held at once.
    """
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket.clear()
            size = 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def write_shards(folder: Path, tensors: NamedTensors, writer: int, shard_bytes: float = SHARD_BYTES) -> list[Shard]:
    """Write tensors to shards with temporary names, which `finish_shards` replaces.

    Several processes can write to one folder at once if each has its own `writer` number.
    """
    shards = []
    on_host = ((name, tensor.cpu().contiguous()) for name, tensor in tensors)
    for number, bucket in enumerate(buckets(on_host, shard_bytes)):
        name = f"part-{writer}-{number}"
        try:
            save_file(bucket, folder / name, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        shards.append((name, {key: tensor.nbytes for key, tensor in bucket.items()}))
    return shards


def finish_shards(folder: Path, shards: list[Shard]) -> None:
    """Give all writers' shards their Hugging Face names, and write the index if there are several."""
    weight_map: dict[str, str] = {}
    for number, (temporary, sizes) in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SINGLE_FILE
        # safetensors makes its files readable by their owner only. Give them the folder's permissions.
        (folder / temporary).rename(folder / name).chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(sizes, name)
    if len(shards) > 1:
        total = sum(size for _, sizes in shards for size in sizes.values())
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
