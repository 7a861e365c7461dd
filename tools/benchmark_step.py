"""A whole GRPO step in TRL and then in megarl, with the same prompts, lengths, threads and precision."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from measure import ROOT, measure

from megarl.models.folder import open_model
from megarl.records import Metrics
from megarl.tracking.metrics import MetricsFile

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER_PACKAGES = ["trl==1.20.0", "transformers==5.27.1", "torch==2.14.1"]
# micro_batch is TRL's rows in a backward pass. Each side holds at most about 1,600 tokens at a time.
WORKLOADS = {
    "short": {"prompts": 8, "prompt_tokens": 64, "micro_batch": 16},
    "long": {"prompts": 2, "prompt_tokens": 384, "micro_batch": 4},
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
        "new_tokens": 32,
        "lr": 2e-5,
        "steps": steps,
    }


def run_trl(python: Path, work: dict[str, Any], folder: Path) -> list[Metrics]:
    (folder / "work.json").write_text(json.dumps(work))
    measure([python, ROOT / "tools/trl_steps.py", folder / "work.json"], folder / "log")
    return MetricsFile(folder / "trl.jsonl").read()


def run_megarl(work: dict[str, Any], folder: Path, overrides: list[str]) -> list[Metrics]:
    (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in work["texts"]))
    (folder / "reward.py").write_text(RANDOM_REWARD)
    sizes = {"prompts": work["prompts"], "samples": work["samples"], "max_new_tokens": work["new_tokens"]}
    config = {
        "model": {"path": work["model"]},
        "data": {"train": str(folder / "data.jsonl")},
        "reward": {"path": str(folder / "reward.py")},
        "algorithm": {"aggregation": "token-mean"},
        "rollout": sizes | {"ignore_eos": True},
        "train": {"max_tokens": 1536},
        "optim": {"lr": work["lr"]},
        "cluster": {"gpus_per_node": 0},
        "checkpoint": {"final": False},
        "run": {"dir": str(folder / "run"), "steps": work["steps"]},
    }
    (folder / "conf.yaml").write_text(yaml.safe_dump(config))
    measure([sys.executable, "-m", "megarl", "train", folder / "conf.yaml", *overrides], folder / "log")
    steps = MetricsFile(folder / "run/metrics.jsonl").read()
    expected = work["prompts"] * work["samples"], work["new_tokens"]
    assert all((step["train/rows"], step["rollout/length"]) == expected for step in steps)
    return steps


def summary(steps: list[Metrics]) -> str:
    times = [step["time/step"] for step in steps]
    generating = fmean(step["time/rollout"] for step in steps)
    return f"{fmean(times):.1f} ({min(times):.1f} to {max(times):.1f}) | {generating:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for megarl's side")
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    python = peer_python()
    print("| Workload | TRL step, s | Generating | megarl step, s | Generating | Ratio |\n|---|---|---|---|---|---|")
    for name in arguments.workload or WORKLOADS:
        work = describe_work(name, arguments.steps)
        with tempfile.TemporaryDirectory() as scratch:
            theirs, ours = run_trl(python, work, Path(scratch)), run_megarl(work, Path(scratch), arguments.overrides)
        ratio = sum(step["time/step"] for step in theirs) / sum(step["time/step"] for step in ours)
        print(f"| {name} | {summary(theirs)} | {summary(ours)} | {ratio:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
