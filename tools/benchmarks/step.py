"""A whole GRPO step in TRL and then in megarl, with the same prompts, lengths, threads and precision."""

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
from tools.benchmarks.figures import ratio, spread
from tools.benchmarks.measure import ROOT, measure, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER_PACKAGES = ["trl==1.20.0", "transformers==5.27.1", "torch==2.14.1"]
# micro_batch is TRL's rows in a backward pass. They hold 1,100 to 1,700 tokens.
WORKLOADS = {
    "short": {"prompts": 8, "prompt_tokens": 64, "new_tokens": 32, "micro_batch": 16},
    "long": {"prompts": 2, "prompt_tokens": 384, "new_tokens": 32, "micro_batch": 4},
    "unshared": {"prompts": 1, "prompt_tokens": 16, "new_tokens": 256, "micro_batch": 4},
}
RANDOM_REWARD = "import random\n\ndef reward_func(**_):\n    return random.random()\n"  # No row is dropped.


def peer_python() -> Path:
    """TRL needs a newer transformers than SGLang allows, so it gets an environment of its own."""
    folder = ROOT / ".tools" / "trl"
    uv, python = subprocess.check_output([ROOT / "tools/install.sh", "--tools"], text=True).splitlines()
    subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", python, folder], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", folder, *PEER_PACKAGES], check=True)
    return folder / "bin/python"


def describe_work(name: str, steps: int) -> dict[str, Any]:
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
    (folder / "work.json").write_text(json.dumps(work))
    measure([python, ROOT / "tools/benchmarks/trl_steps.py", folder / "work.json"], folder / "log")
    return MetricsFile(folder / "trl.jsonl").read()


def run_megarl(work: dict[str, Any], folder: Path) -> tuple[list[Metrics], float]:
    (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in work["texts"]))
    (folder / "reward.py").write_text(RANDOM_REWARD)
    sizes = {"prompts": work["prompts"], "samples": work["samples"], "max_new_tokens": work["new_tokens"]}
    config = {
        "model": {"path": work["model"]},
        "data": {"train": str(folder / "data.jsonl")},
        "reward": {"path": str(folder / "reward.py")},
        "algorithm": {"aggregation": "token-mean"},
        "rollout": sizes | {"ignore_eos": True},
        "train": {"max_tokens": 640},
        "optim": {"lr": work["lr"]},
        "run": {"steps": work["steps"]},
    }
    steps, startup = train(config, folder)
    expected = work["prompts"] * work["samples"], work["new_tokens"]
    assert all((step["train/rows"], step["rollout/length"]) == expected for step in steps)
    return steps, startup


def sustained_flops(seconds: float = 5) -> float:
    """Of one of the model's products, on megarl's back end. A shared machine's bursts can be half as fast again."""
    tune_cpu(int(os.environ["OMP_NUM_THREADS"]))
    left, right, count, started = torch.randn(2048, 576), torch.randn(1536, 576), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        torch.nn.functional.linear(left, right)
        count += 1
    return count * 2 * len(left) * right.numel() / elapsed


def measure_all(steps: int) -> Iterator[str]:
    python = peer_python()
    for name in WORKLOADS:
        work = describe_work(name, steps)
        with tempfile.TemporaryDirectory() as scratch:
            theirs, (ours, startup) = run_trl(python, work, Path(scratch)), run_megarl(work, Path(scratch))
        yield from _describe(name, theirs, ours)
        yield f"  from the command to the first rollout: {startup:.1f} s"


def _describe(name: str, theirs: list[Metrics], ours: list[Metrics]) -> Iterator[str]:
    def column(steps: list[Metrics], metric: str) -> list[float]:
        return [step[metric] for step in steps]

    yield f"{name}: {ratio(column(theirs, 'time/step'), column(ours, 'time/step'))}"
    for side, steps in (("TRL", theirs), ("megarl", ours)):
        times = (
            f"{spread(column(steps, 'time/step'))} s, of which generating {spread(column(steps, 'time/generating'))}"
        )
        yield f"  {side}: {times}; peak {steps[-1]['memory/peak_gib']:.2f} GiB"
    rate = sustained_flops()
    over_floor = [step["time/update"] * rate / step["train/flops"] for step in ours]
    yield f"  update over its floor: {spread(over_floor, '.2f')}, at {rate / 1e9:.0f} GFLOP/s"
    others = [1 - (s["time/generating"] + s["time/update"] - s["time/packing"]) / s["time/step"] for s in ours]
    yield f"  neither generation nor update: {spread(others, '.1%')}"
