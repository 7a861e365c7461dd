"""Finding each tensor in a Hugging Face folder and checking its shape, from the files' headers. Imports no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from megarl.core.errors import UserError
from megarl.core.files import read_json_object
from megarl.models.architecture import Architecture
from megarl.models.block_fp8 import BLOCK, SCALE_SUFFIX
from megarl.models.weight_table import HF_HEAD, hf_shapes

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
FP8 = "F8_E4M3"
TEXT_MODEL = "model.language_model."  # In a model that also reads images, this takes the place of `model.`
STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class Location:
    """Where a tensor is stored. It may be a part of a larger stored tensor."""

    file: Path
    stored_name: str
    shape: tuple[int, ...]
    dtype: str  # torch's name for a float type that can be trained. For any other, that of safetensors.
    expert: int | None = None  # Set where the file stacks all experts in one tensor.
    first_row: int = 0  # Above 0 for an up projection that is stored after its gate projection.
    scales: "Location | None" = None  # For a tensor in FP8, the scale of each of its blocks.


def listed_files(folder: Path) -> list[str]:
    """Return the names of the shards that the folder's index lists."""
    return sorted(set(read_json_object(folder / INDEX).get("weight_map", {}).values()))


def weight_files(folder: Path) -> list[Path]:
    """Return the folder's safetensors files, or raise UserError if one is missing."""
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).exists():
        raise UserError(f"{folder} has neither {SINGLE_FILE} nor {INDEX}. Save the weights as safetensors.")
    files = [folder / name for name in listed_files(folder)]
    for file in files:
        if not file.exists():
            raise UserError(f"{file} is missing, though {INDEX} lists it. Download or copy it again.")
    return files


def locate_tensors(folder: Path, model: Architecture) -> dict[str, Location]:
    """Return the location of each tensor by name, with stacked experts listed separately.

    Trained tensors have the weight table's names, and carried ones their own.
    Raise UserError if a tensor is missing, unexpected, stored twice or of the wrong shape.
    """
    found: dict[str, Location] = {}
    for stored in _with_scales([stored for file in weight_files(folder) for stored in read_header(file)]):
        is_carried = stored.stored_name.startswith(model.files.carried)
        if stored.dtype not in _DTYPES.values() and not (is_carried or stored.scales):
            found_as = f"{stored.stored_name} is stored as {stored.dtype}"
            raise UserError(f"{stored.file}: {found_as}. Use the model before it was quantized.")
        for name, location in [(stored.stored_name, stored)] if is_carried else _unstack(stored):
            if name in found:
                files = f"{found[name].file.name} and {stored.file.name}"
                raise UserError(f"{folder}: {name} is stored twice, in {files}.")
            found[name] = location
    shapes = hf_shapes(model)
    # Some files keep a copy of a tied output layer, or the RoPE frequencies, which follow from the config.
    stored_shapes = {
        name: location.shape
        for name, location in found.items()
        if name in shapes or not (name == HF_HEAD or name.endswith("rotary_emb.inv_freq"))
        if not name.startswith(model.files.carried)
    }
    check_tensors(folder, shapes, stored_shapes)
    return found


def check_tensors(
    folder: Path,
    expected: dict[str, tuple[int, ...]],
    stored: dict[str, tuple[int, ...]],
    described_by: str = "its config.json",
) -> None:
    """Raise UserError unless the stored tensors have exactly the expected names and shapes."""
    problems = {
        "missing": [name for name in expected if name not in stored],
        "unexpected": [name for name in stored if name not in expected],
        "of the wrong shape": [
            f"{name} is {list(stored[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if stored.get(name, shape) != shape
        ],
    }
    found = [
        f"{len(names)} {kind} ({'; '.join(names[:3])}{'; ...' if names[3:] else ''})"
        for kind, names in problems.items()
        if names
    ]
    if found:
        raise UserError(f"The tensors in {folder} do not match {described_by}: {', '.join(found)}.")


def read_header(file: Path) -> list[Location]:
    """Return where each tensor of a safetensors file is, with its shape."""
    try:
        with safe_open(file, "numpy") as tensors:
            slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
            header = {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except (SafetensorError, OSError) as error:
        raise UserError(f"{file} is truncated or damaged ({error}). Download or copy it again.") from error
    return [Location(file, name, shape, _DTYPES.get(dtype, dtype)) for name, (shape, dtype) in header.items()]


def _with_scales(tensors: list[Location]) -> Iterator[Location]:
    """Yield the tensors but for FP8 scales, which go with their own tensor. They may be in another file."""
    by_name = {stored.stored_name: stored for stored in tensors}
    scaled = {name for name, stored in by_name.items() if stored.dtype == FP8 and name + SCALE_SUFFIX in by_name}
    for stored in tensors:
        if (name := stored.stored_name) in scaled:
            scales, blocks = by_name[name + SCALE_SUFFIX], [math.ceil(side / BLOCK) for side in stored.shape[-2:]]
            if len(blocks) < 2 or scales.shape != (*stored.shape[:-2], *blocks) or scales.dtype not in _DTYPES.values():
                raise UserError(
                    f"{scales.file}: {scales.stored_name} is not one float for each {BLOCK} x {BLOCK} block."
                )
            yield replace(stored, scales=scales)
        elif name.removesuffix(SCALE_SUFFIX) not in scaled:
            yield stored


def _unstack(stored: Location) -> list[tuple[str, Location]]:
    """Split a tensor that stacks all of a layer's experts into one entry for each expert and projection."""
    name = stored.stored_name.replace(TEXT_MODEL, "model.")
    prefix, _, kind = name.rpartition(".experts.")
    parts = STACKED_EXPERTS.get(kind)
    if parts is None or len(stored.shape) != 3 or stored.shape[1] % len(parts):
        return [(name, stored)]
    experts, rows, columns = stored.shape[0], stored.shape[1] // len(parts), stored.shape[2]
    return [
        (
            f"{prefix}.experts.{expert}.{part}.weight",
            replace(stored, shape=(rows, columns), expert=expert, first_row=number * rows),
        )
        for expert in range(experts)
        for number, part in enumerate(parts)
    ]
