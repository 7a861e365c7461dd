"""Times a whole GRPO step in a peer and then in megarl, with the same prompts, lengths, threads and precision."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megarl.core.records import Metrics
from tools.benchmarks.figures import format_range, format_speedup
from tools.benchmarks.matmul_rate import sustained_flops
from tools.benchmarks.measure import train
from tools.benchmarks.peers import fastest_peer, format_steps
from tools.benchmarks.step_workloads import WARM_UP_STEPS, WORKLOADS, make_workload

# Random rewards give every row an advantage, so none is dropped.
RANDOM_REWARD = "import random\n\ndef reward_func(**_):\n    return random.random()\n"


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
        "lora": {"rank": work["lora_rank"]},
        "optim": {"lr": work["lr"]},
        "run": {"steps": work["steps"]},
    }
    steps, startup = train(config, folder)
    expected = work["prompts"] * work["samples"], work["new_tokens"]
    assert all((step["train/rows"], step["rollout/length"]) == expected for step in steps)
    return steps, startup


def measure_all(steps: int) -> Iterator[str]:
    """Yield megarl's speedup over the fastest peer for each workload, and where its time goes."""
    for name in WORKLOADS:
        yield from measure_workload(name, steps)


def measure_workload(name: str, steps: int) -> Iterator[str]:
    """Yield the results of one workload, on which the peer trains first."""
    peer = fastest_peer(name)
    peer_steps = peer.run(WORKLOADS[name], steps)
    peer_rate = sustained_flops()  # Shows whether a shared machine's load changed between the two sides.
    with tempfile.TemporaryDirectory() as scratch:
        own_steps, startup = run_megarl(make_workload(WORKLOADS[name], WARM_UP_STEPS + steps), Path(scratch))
    own_steps = own_steps[WARM_UP_STEPS:]
    peer_seconds, own_seconds = ([step["time/step"] for step in side] for side in (peer_steps, own_steps))
    yield f"{name}: {format_speedup(peer_seconds, own_seconds)}"
    yield f"  {peer.library}: {format_steps(peer_steps)}; matmuls afterwards {peer_rate / 1e9:.0f} GFLOP/s"
    yield f"  megarl: {format_steps(own_steps)}"
    rate = sustained_flops()
    over_ideal = [step["time/update"] * rate / step["train/flops"] for step in own_steps]
    yield f"  update: {format_range(over_ideal, '.2f')} times what its FLOPs take at {rate / 1e9:.0f} GFLOP/s"
    others = [1 - (s["time/generating"] + s["time/update"] - s["time/packing"]) / s["time/step"] for s in own_steps]
    yield f"  share of the step outside generation and the update: {format_range(others, '.1%')}"
    yield f"  from the command to the first rollout: {startup:.1f} s"
