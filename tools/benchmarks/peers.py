"""Runs other trainers on megarl's workloads, and compares their settings to find the fastest."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megarl.core.records import Metrics
from megarl.tracking.metrics import MetricsFile
from tools.benchmarks.figures import format_range
from tools.benchmarks.matmul_rate import sustained_flops
from tools.benchmarks.measure import ROOT, measure
from tools.benchmarks.step_workloads import WARM_UP_STEPS, WORKLOADS, make_workload

_PACKAGES = {
    "trl": ["trl==1.20.0", "transformers==5.27.1", "torch==2.14.1", "peft==0.22.0"],
    "skyrl": ["skyrl[tinker,jax]==0.4.0", "flax==0.12.12", "jax==0.11.1"],  # flax does not import with jax 0.12.2.
}
# glibc then keeps all freed memory, in huge pages. Otherwise page faults take a third of TRL's update.
_KEEP_MEMORY = ("MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**40}", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1")
_CONTINUOUS_BATCHING = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"page_size": 32},  # Samples share only a prompt's whole pages.
    "generation_kwargs": {"eos_token_id": -1},  # Continuous batching ignores min_new_tokens.
}


@dataclass(frozen=True)
class Peer:
    """Another trainer, with its settings."""

    library: str  # "trl" or "skyrl", which trl_steps.py or skyrl_steps.py runs.
    settings: dict[str, Any] = field(default_factory=dict)  # For TRL's GRPOConfig, or SkyRL's JaxBackendConfig.
    env_vars: tuple[str, ...] = _KEEP_MEMORY
    micro_batch_divisor: int = 1

    def install(self) -> Path:
        """Install it in an environment of its own, since its pins conflict with SGLang's, and return that Python."""
        folder = ROOT / ".tools" / self.library
        uv, python = subprocess.check_output([ROOT / "tools/install.sh", "--tools"], text=True).splitlines()
        subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", python, folder], check=True)
        subprocess.run([uv, "pip", "install", "--quiet", "--python", folder, *_PACKAGES[self.library]], check=True)
        return folder / "bin/python"

    def run(self, shape: dict[str, int], steps: int) -> list[Metrics]:
        """Train on a workload, and return the metrics of each timed step."""
        work = make_workload(shape, WARM_UP_STEPS + steps)
        work |= {"settings": self.settings, "micro_batch": shape["micro_batch"] // self.micro_batch_divisor}
        with tempfile.TemporaryDirectory() as scratch:
            folder, script = Path(scratch), ROOT / "tools/benchmarks" / f"{self.library}_steps.py"
            (folder / "work.json").write_text(json.dumps(work))
            measure(["env", *self.env_vars, self.install(), script, folder / "work.json"], folder / "log")
            return MetricsFile(folder / "peer.jsonl").read()[WARM_UP_STEPS:]


COMPILED_TRL, SKYRL = Peer("trl", {"torch_compile": True}), Peer("skyrl", {"loss_chunk_size": 0})
_TRL_CANDIDATES = {
    "TRL": Peer("trl"),
    "TRL, with half the micro-batch": Peer("trl", micro_batch_divisor=2),
    "TRL, with a static cache": Peer("trl", {"cache_implementation": "static"}),
    "TRL, with continuous batching": Peer("trl", _CONTINUOUS_BATCHING),
    "TRL, with torch.compile": COMPILED_TRL,
}
# Each workload's candidates. SkyRL's JAX back end trains only adapters.
PEERS = {
    "short": {"TRL, with glibc's default allocator": Peer("trl", env_vars=())} | _TRL_CANDIDATES,
    "long": _TRL_CANDIDATES,
    "unshared": _TRL_CANDIDATES,
    "lora": {
        "TRL, with torch.compile": COMPILED_TRL,
        "SkyRL": Peer("skyrl"),
        "SkyRL, with the loss in one chunk": SKYRL,
    },
}


def fastest_peer(workload: str) -> Peer:
    """Return the peer to compare megarl with. docs/performance.md gives the reasons for the choice."""
    return SKYRL if workload == "lora" else COMPILED_TRL


def format_steps(steps: list[Metrics]) -> str:
    """Return the seconds of a step and of its generation, and the peak memory."""
    total, generating = (format_range([step[name] for step in steps]) for name in ("time/step", "time/generating"))
    return f"{total} s, of which generating {generating}; peak {steps[-1]['memory/peak_gib']:.2f} GiB"


def measure_all(steps: int) -> Iterator[str]:
    """Yield each candidate's time on a quarter of its workload's prompts, or on one."""
    for workload, peers in PEERS.items():
        shape = WORKLOADS[workload] | {"prompts": max(WORKLOADS[workload]["prompts"] // 4, 1)}
        for name, peer in peers.items():
            timed = format_steps(peer.run(shape, steps))
            yield f"{workload}, {name}: {timed}; matmuls afterwards {sustained_flops() / 1e9:.0f} GFLOP/s"
