"""Measure the time and peak memory of `megarl convert`: python tools/benchmarks/convert.py

It converts random models of 1, 23 and 46 layers (the second has 3 GB) to Megatron format and back.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

from megarl.checkpoint.hf_files import finish_shards, write_shards
from megarl.models.families import read_architecture
from megarl.models.weight_table import hf_shapes
from tools.benchmarks.measure import anonymous_bytes, measure

CONFIG = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}


def write_random_model(folder: Path, layers: int) -> tuple[int, int]:
    """Write a random bfloat16 model, and return its size and that of its largest tensor, in bytes."""
    config = CONFIG | {"num_hidden_layers": layers}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shapes = hf_shapes(read_architecture(config, "the benchmark's config"))
    tensors = ((name, torch.rand(shape).bfloat16()) for name, shape in shapes.items())
    finish_shards(folder, write_shards(folder, tensors, 0))
    sizes = [2 * torch.Size(shape).numel() for shape in shapes.values()]
    return sum(sizes), max(sizes)


def main() -> None:
    print("| Layers | Model MB | Largest tensor MB | To | Seconds | Peak MB |\n|---|---|---|---|---|---|")
    for layers in (1, 23, 46):
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "source")
            total, largest = write_random_model(source, layers)
            for to in ("megatron", "hf"):
                command = [sys.executable, "-m", "megarl", "convert", source, Path(scratch, to), "--to", to]
                run = measure(command, Path(scratch, "log"), anonymous_bytes, interval=0.005)
                sizes = f"{total / 1e6:.0f} | {largest / 1e6:.0f}"
                print(f"| {layers} | {sizes} | {to} | {run.seconds:.0f} | {run.peak_bytes / 1e6:.0f} |", flush=True)
                source = Path(scratch, to)


if __name__ == "__main__":
    main()
