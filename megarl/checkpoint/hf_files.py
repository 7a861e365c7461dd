"""Reading parts of weights from Hugging Face safetensors files, and writing such files one shard at a time."""

from collections.abc import Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megarl.checkpoint.hf_index import INDEX, SINGLE_FILE, Location, locate_tensors
from megarl.core.errors import UserError
from megarl.core.files import write_json
from megarl.models.architecture import Architecture
from megarl.models.block_fp8 import BLOCK
from megarl.models.weight_map import HfRows, Weight
from megarl.models.weight_table import HF_EMBEDDING, HF_HEAD

NamedTensors = Iterable[tuple[str, Tensor]]
Shard = tuple[str, dict[str, int]]  # A file's name, and the bytes of each tensor in it.
SHARD_BYTES = 2_000_000_000


class HfReader:
    """Reads Megatron weights, or parts of them, from a Hugging Face folder. See `weights.Reader`.

    A weight in block-scaled FP8 is read as its value times its scale, and counts as stored in bfloat16.
    """

    def __init__(self, folder: Path, model: Architecture) -> None:
        self._locations, self._carried = locate_tensors(folder, model), model.files.carried
        self._files: dict[Path, Any] = {}
        if model.tied and HF_HEAD in self._locations:
            rows = min(model.vocabulary, 64)
            if not torch.equal(self._slice(HfRows(HF_HEAD, 0, rows)), self._slice(HfRows(HF_EMBEDDING, 0, rows))):
                raise UserError(
                    f"{folder}: config.json ties the output layer to the embedding, but {HF_HEAD} differs from it. "
                    "Set tie_word_embeddings to false there."
                )

    def dtype(self, weight: Weight) -> torch.dtype:
        locations = (self._locations[source.hf_name] for source in weight.sources)
        dtypes: set[torch.dtype] = {torch.bfloat16 if at.scales else getattr(torch, at.dtype) for at in locations}
        return reduce(torch.promote_types, dtypes)

    def read(self, weight: Weight, part: range) -> Tensor:
        if weight.split == "columns":
            return self._slice(weight.sources[0], slice(part.start, part.stop))
        pieces = [self._slice(source) for source in weight.sources_of(part)]
        rows = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return rows[:, 0] if weight.is_convolution else rows

    def carried(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors that are not trained. Those in FP8 become bfloat16, like the rest of an export."""
        for name, location in self._locations.items():
            if name.startswith(self._carried):
                tensor = self._open(location).get_tensor(name)
                if location.scales:
                    tensor = (tensor.float() * self._scales(location, (), slice(None))).bfloat16()
                yield name, tensor

    def _slice(self, source: HfRows, *columns: slice) -> Tensor:
        location = self._locations[source.hf_name]
        stored = self._open(location).get_slice(location.stored_name)
        rows = slice(start := location.first_row + source.start, start + source.rows)
        expert = () if location.expert is None else (location.expert,)
        tensor: Tensor = stored[(*expert, rows, *columns)]
        return tensor.float() * self._scales(location, expert, rows)[:, *columns] if location.scales else tensor

    def _scales(self, location: Location, expert: tuple[int, ...], rows: slice) -> Tensor:
        """Return the scale of each element in some rows of an FP8 tensor."""
        assert location.scales
        blocks: Tensor = self._open(location.scales).get_tensor(location.scales.stored_name)[expert].float()
        height, width = self._open(location).get_slice(location.stored_name).get_shape()[-2:]
        return blocks[..., torch.arange(height)[rows] // BLOCK, :][..., torch.arange(width) // BLOCK]

    def _open(self, location: Location) -> Any:
        if location.file not in self._files:
            self._files[location.file] = safe_open(location.file, "pt")
        return self._files[location.file]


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
