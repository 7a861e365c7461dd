"""Finding each tensor in a Hugging Face folder and checking its shape, from the files' headers. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from megarl.core.errors import UserError
from megarl.core.files import read_json_object
from megarl.models.architecture import Architecture
from megarl.models.weight_table import HF_HEAD, hf_shapes

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}


@dataclass(frozen=True)
class Location:
    """Where a tensor is stored. It may be a part of a larger stored tensor."""

    file: Path
    stored_name: str
    shape: tuple[int, ...]
    dtype: str
    expert: int | None = None  # Set where the file stacks all experts in one tensor.
    first_row: int = 0  # Above 0 for an up projection that is stored after its gate projection.


def weight_files(folder: Path) -> list[Path]:
    """Return the folder's safetensors files, or raise UserError if one is missing."""
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).exists():
        raise UserError(f"{folder} has neither {SINGLE_FILE} nor {INDEX}. Save the weights as safetensors.")
    files = [folder / name for name in sorted(set(read_json_object(folder / INDEX).get("weight_map", {}).values()))]
    for file in files:
        if not file.exists():
            raise UserError(f"{file} is missing, though {INDEX} lists it. Download or copy it again.")
    return files


def locate_tensors(folder: Path, model: Architecture) -> dict[str, Location]:
    """Return the location of each tensor by name, with stacked experts listed separately.

    Raise UserError if a tensor is missing, unexpected, stored twice or of the wrong shape.
    """
    found: dict[str, Location] = {}
    for file in weight_files(folder):
        for stored in _read_header(file):
            for name, location in _unstack(stored):
                if name in found:
                    raise UserError(f"{folder}: {name} is stored twice, in {found[name].file.name} and {file.name}.")
                found[name] = location
    shapes = hf_shapes(model)
    # Some files keep a copy of a tied output layer, or the RoPE frequencies, which follow from the config.
    stored_shapes = {
        name: location.shape
        for name, location in found.items()
        if name in shapes or not (name == HF_HEAD or name.endswith("rotary_emb.inv_freq"))
    }
    check_tensors(folder, shapes, stored_shapes)
    return found


def check_tensors(folder: Path, expected: dict[str, tuple[int, ...]], stored: dict[str, tuple[int, ...]]) -> None:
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
        raise UserError(f"The tensors in {folder} do not match its config.json: {', '.join(found)}.")


def _read_header(file: Path) -> list[Location]:
    try:
        with safe_open(file, "numpy") as tensors:
            slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
            header = {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except (SafetensorError, OSError) as error:
        raise UserError(f"{file} is truncated or damaged ({error}). Download or copy it again.") from error
    for name, (_, dtype) in header.items():
        if dtype not in _DTYPES:
            raise UserError(f"{file}: {name} is stored as {dtype}. Use the model before it was quantized.")
    return [Location(file, name, shape, _DTYPES[dtype]) for name, (shape, dtype) in header.items()]


def _unstack(stored: Location) -> list[tuple[str, Location]]:
    """Split a tensor that stacks all of a layer's experts into one entry for each expert and projection."""
    prefix, _, kind = stored.stored_name.rpartition(".experts.")
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(kind)
    if parts is None or len(stored.shape) != 3 or stored.shape[1] % len(parts):
        return [(stored.stored_name, stored)]
    experts, rows, columns = stored.shape[0], stored.shape[1] // len(parts), stored.shape[2]
    return [
        (
            f"{prefix}.experts.{expert}.{part}.weight",
            Location(stored.file, stored.stored_name, (rows, columns), stored.dtype, expert, number * rows),
        )
        for expert in range(experts)
        for number, part in enumerate(parts)
    ]
