"""Times a whole GRPO step in TRL and then in megarl, with the same prompts, lengths, threads and precision."""

import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megarl.checkpoint.model_folder import open_model
from megarl.core.records import Metrics
from megarl.platform.device import tune_cpu
from megarl.tracking.metrics import MetricsFile
from tools.benchmarks.figures import format_range, format_speedup
from tools.benchmarks.measure import ROOT, measure, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRL_PACKAGES = ["trl==1.20.0", "transformers==5.27.1", "torch==2.14.1"]
# micro_batch is the number of rows in each of TRL's backward passes, which comes to 1,100 to 1,700 tokens.
WORKLOADS = {
    "short": {"prompts": 8, "prompt_tokens": 64, "new_tokens": 32, "micro_batch": 16},
    "long": {"prompts": 2, "prompt_tokens": 384, "new_tokens": 32, "micro_batch": 4},
    "unshared": {"prompts": 1, "prompt_tokens": 16, "new_tokens": 256, "micro_batch": 4},
}
# Random rewards give every row an advantage, so none is dropped.
RANDOM_REWARD = "import random\n\ndef reward_func(**_):\n    return random.random()\n"


def install_trl() -> Path:
    """Install TRL in its own environment and return that Python. It needs a newer transformers than SGLang allows."""
    folder = ROOT / ".tools" / "trl"
    uv, python = subprocess.check_output([ROOT / "tools/install.sh", "--tools"], text=True).splitlines()
    subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", python, folder], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", folder, *TRL_PACKAGES], check=True)
    return folder / "bin/python"


def make_workload(name: str, steps: int) -> dict[str, Any]:
    """Return the settings that both sides train with, and prompts of exactly the workload's length."""
    model = open_model(MODEL, "the benchmark's model")
    tokenizer, rng, shape = model.load_tokenizer(), random.Random(0), WORKLOADS[name]
    texts = []
    for _ in range(steps * shape["prompts"]):
        questions = " ".join(f"What is {rng.randint(10, 99)} + {rng.randint(10, 99)}?" for _ in range(64))
        texts.append(tokenizer.decode(tokenizer.encode(questions)[: shape["prompt_tokens"]]))
        assert len(tokenizer.encode(texts[-1])) == shape["prompt_tokens"]
    return shape | {
        "model": str(model.path),
        "texts": texts,
        "samples": 8,
        "lr": 2e-5,
        "steps": steps,
    }


def run_trl(python: Path, work: dict[str, Any], folder: Path) -> list[Metrics]:
    """Train with TRL, and return each step's metrics."""
    (folder / "work.json").write_text(json.dumps(work))
    measure([python, ROOT / "tools/benchmarks/trl_steps.py", folder / "work.json"], folder / "log")
    return MetricsFile(folder / "trl.jsonl").read()


def run_megarl(work: dict[str, Any], folder: Path) -> tuple[list[Metrics], float]:
    """Train with megarl, and return each step's metrics and the startup time in seconds."""
    (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in work["texts"]))
    (folder / "reward.py").write_text(RANDOM_REWARD)
    sizes = {"prompts": work["prompts"], "samples": work["samples"], "max_new_tokens": work["new_tokens"]}
    config = {
        "model": {"path": work["model"]},
        "data": {"train": str(folder / "data.jsonl")},
        "reward": {"path": str(folder / "reward.py")},
        "algorithm": {"aggregation": "token-mean"},
        "rollout": sizes | {"ignore_eos": True},
        "optim": {"lr": work["lr"]},
        "run": {"steps": work["steps"]},
    }
    steps, startup = train(config, folder)
    expected = work["prompts"] * work["samples"], work["new_tokens"]
    assert all((step["train/rows"], step["rollout/length"]) == expected for step in steps)
    return steps, startup


def sustained_flops(seconds: float = 5) -> float:
    """Return the FLOP/s of one of the model's matmuls, with megarl's CPU settings.

    It is timed over several seconds, since a shared machine can be 50% faster in a short burst.
    """
    tune_cpu(int(os.environ["OMP_NUM_THREADS"]))
    left, right, count, started = torch.randn(2048, 576), torch.randn(1536, 576), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        torch.nn.functional.linear(left, right)
        count += 1
    return count * 2 * len(left) * right.numel() / elapsed


def measure_all(steps: int) -> Iterator[str]:
    """Yield megarl's speedup over TRL for each workload, and where its time goes."""
    python = install_trl()
    for name in WORKLOADS:
        work = make_workload(name, steps)
        with tempfile.TemporaryDirectory() as scratch:
            trl_steps = run_trl(python, work, Path(scratch))
            megarl_steps, startup = run_megarl(work, Path(scratch))
        yield from _format_results(name, trl_steps, megarl_steps)
        yield f"  from the command to the first rollout: {startup:.1f} s"


def _format_results(name: str, trl_steps: list[Metrics], megarl_steps: list[Metrics]) -> Iterator[str]:
    def column(steps: list[Metrics], metric: str) -> list[float]:
        return [step[metric] for step in steps]

    yield f"{name}: {format_speedup(column(trl_steps, 'time/step'), column(megarl_steps, 'time/step'))}"
    for side, steps in (("TRL", trl_steps), ("megarl", megarl_steps)):
        total, generating = (format_range(column(steps, metric)) for metric in ("time/step", "time/generating"))
        yield f"  {side}: {total} s, of which generating {generating}; peak {steps[-1]['memory/peak_gib']:.2f} GiB"
    rate = sustained_flops()
    over_ideal = [step["time/update"] * rate / step["train/flops"] for step in megarl_steps]
    yield f"  update: {format_range(over_ideal, '.2f')} times what its FLOPs take at {rate / 1e9:.0f} GFLOP/s"
    others = [1 - (s["time/generating"] + s["time/update"] - s["time/packing"]) / s["time/step"] for s in megarl_steps]
    yield f"  share of the step outside generation and the update: {format_range(others, '.1%')}"
