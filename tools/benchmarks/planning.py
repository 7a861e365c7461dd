"""Times `megarl plan` for Qwen3-235B-A22B on 512 GPUs, from the command's start to its exit."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.benchmarks.figures import format_range
from tools.benchmarks.measure import measure

# The sizes in the model's published config.json, so that nothing is downloaded.
QWEN3_235B = {
    "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288,
    "num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
    "num_experts_per_tok": 8, "moe_intermediate_size": 1536, "max_position_embeddings": 40960,
    "norm_topk_prob": True, "rope_theta": 1e6,
}  # fmt: skip


def measure_all(repeats: int) -> Iterator[str]:
    """Yield the time for each of the model's recipes."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(QWEN3_235B))
        for recipe in ("grpo_qwen3_235b_a22b", "grpo_qwen3_235b_a22b_async"):
            command = [sys.executable, "-m", "megarl", "plan", recipe, f"model.path={folder}", "--json"]
            seconds = [measure(command, folder / "log", interval=0.05).seconds for _ in range(repeats)]
            layouts = json.loads((folder / "log").read_text())["layouts"]
            yield f"{recipe}: {format_range(seconds, '.1f')} s, and {len(layouts)} layouts fit"
