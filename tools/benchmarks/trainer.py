"""Time the policy update on a random model: python tools/benchmarks/trainer.py [--steps N] [--cpu]

It compares megarl with prefix sharing, megarl without it, and plain transformers, and prints a line of JSON for each.
The CPU workload is 8-turn episodes on SmolLM2-135M's architecture. The GPU workload is single turns on Qwen3-0.6B's,
in micro-batches of 16,384 tokens. It needs only torch, transformers, megatron-core and OmegaConf.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megarl.config.load import load_config
from megarl.core.system.stop import StopRequest
from megarl.launch.preflight import prepare_job
from megarl.launch.rank import join_ranks, run_rank
from tools.benchmarks.figures import format_range, format_speedup

_ARCHITECTURE_KEYS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim",
)  # fmt: skip


@dataclass(frozen=True)
class Workload:
    """A model's architecture, and the sizes of the rollout that it trains on."""

    architecture: tuple[Any, ...]  # The values of _ARCHITECTURE_KEYS.
    groups: int
    samples: int
    turns: int
    tokens: tuple[int, int, int]  # The lengths of a prompt, a response and an observation.
    max_tokens: int
    on_gpu: bool
    more_fields: dict[str, int] = field(default_factory=dict)  # Of the model's config.

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield random rows in the format of a saved rollout. Each turn's prompt extends the turn before."""
        rng = np.random.default_rng(0)

        def random_tokens(part: int) -> list[int]:
            return [int(token) for token in rng.integers(self.architecture[1], size=self.tokens[part])]

        for group in range(self.groups):
            prompt = random_tokens(0)
            for episode in range(self.samples):
                history, labels = prompt, {"group": group, "episode": episode, "reward": rng.random()}
                for output in (random_tokens(1) for _ in range(self.turns)):
                    yield labels | {"prompt_ids": history, "output_ids": output}
                    history = history + output + random_tokens(2)


EPISODES = Workload(("llama", 49152, 576, 1536, 30, 9, 3, 64), 1, 2, 8, (128, 16, 48), 1280, on_gpu=False)
QWEN3 = Workload(("qwen3", 151936, 1024, 3072, 28, 16, 8, 128), 8, 8, 1, (1024, 1024, 0), 16384, on_gpu=True)


# One period of Qwen3.5's layers: three with linear attention, and one with full attention.
LINEAR_EPISODES = replace(
    EPISODES,
    architecture=("qwen3_5_text", 49152, 1024, 3584, 4, 8, 2, 256),
    more_fields={"linear_num_key_heads": 16, "linear_num_value_heads": 16},
)


def measure_all(steps: int) -> Iterator[str]:
    """Yield each variant's update time, on the GPU if there is one."""
    return compare_variants(QWEN3 if torch.cuda.is_available() else EPISODES, steps)


def compare_variants(work: Workload, steps: int) -> Iterator[str]:
    """Yield each variant's update time, and the speed-up from sharing."""
    times = {}
    for result in measure_variants(work, steps):
        if "error" in result:
            raise SystemExit(f"{result['variant']}: {result['error']}")
        seconds = times[result["variant"]] = result["seconds"]
        rates = format_range([result["row_tokens"] / each for each in seconds], ",.0f")
        yield f"{result['variant']}: {format_range(seconds, '.2f')} s, {rates} row tokens a second"
    yield f"sharing: {format_speedup(times['megarl, not sharing'], times['megarl, sharing'])}"


def measure_variants(work: Workload, steps: int) -> Iterator[dict[str, Any]]:
    """Yield each variant's results or its error. Each runs in a subprocess, so a failure does not stop the next."""
    rows, warm_up = list(work.rows()), int(work.on_gpu)  # A GPU's first step compiles.
    tokens = sum(len(row["prompt_ids"]) + len(row["output_ids"]) for row in rows)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = AutoConfig.for_model(
            **dict(zip(_ARCHITECTURE_KEYS, work.architecture, strict=True)),
            **work.more_fields,
            tie_word_embeddings=True,
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        for step in range(1, warm_up + steps + 1):
            (folder / f"step-{step:06d}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        variants = {
            "megarl, sharing": partial(_time_megarl, folder, work, True),
            "megarl, not sharing": partial(_time_megarl, folder, work, False),
            "transformers": partial(_time_transformers, folder, work, warm_up + steps),
        }
        for name, variant in variants.items():
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    by_step = pool.submit(variant).result()
                figures: dict[str, Any] = {key: values[warm_up:] for key, values in by_step.items()}
            except Exception:
                figures = {"error": traceback.format_exc()}
            yield {"variant": name, "row_tokens": tokens, **figures}


def _time_megarl(folder: Path, work: Workload, share: bool) -> dict[str, list[float]]:
    """Replay the saved rollouts on one rank, and return each step's update time, MFU and peak memory."""
    (run := folder / f"run-{share}").mkdir()
    (run / "conf.yaml").touch()
    settings = [f"model.path={folder}/model", f"rollout.replay={folder}", f"run.dir={run}", "checkpoint.final=false"]
    settings += [f"train.max_tokens={work.max_tokens}", f"train.share_prefixes={share}"]
    job = prepare_job(load_config(run / "conf.yaml", [*settings, f"cluster.gpus_per_node={int(work.on_gpu)}"]))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    join_ranks(work.on_gpu, 0, 10, init_method=f"file://{run}/store", rank=0, world_size=1)
    run_rank(job, 0, None, StopRequest(), lambda _: None)
    lines, names = job.folder.metrics.read(), {"seconds": "time/update", "mfu": "speed/mfu", "gib": "memory/peak_gib"}
    return {name: [line[metric] for line in lines] for name, metric in names.items() if metric in lines[0]}


def _time_transformers(folder: Path, work: Workload, steps: int) -> dict[str, list[float]]:
    """Return each step's time in a plain transformers training loop.

    The weights are float32, under bfloat16 autocast on a GPU. Rows of equal length are batched, so nothing is padded.
    """
    device, seconds, by_length = "cuda" if work.on_gpu else "cpu", [], dict[int, list[list[int]]]()
    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32).to(device)
    adam, new = torch.optim.AdamW(model.parameters(), 1e-6, fused=True), work.tokens[1]
    for ids in (row["prompt_ids"] + row["output_ids"] for row in work.rows()):
        by_length.setdefault(len(ids), []).append(ids)
    batches = [b for n, rows in by_length.items() for b in torch.tensor(rows).to(device).split(work.max_tokens // n)]
    for _ in range(steps):
        started = time.perf_counter()
        for batch in batches:
            with torch.autocast(device, torch.bfloat16, enabled=work.on_gpu):
                logits = model(batch[:, :-1], logits_to_keep=new, use_cache=False).logits
            torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch[:, -new:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        next(model.parameters())[0, 0].item()  # Synchronizes with the GPU.
        seconds.append(time.perf_counter() - started)
    return {"seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="timed steps of each variant")
    parser.add_argument("--cpu", action="store_true", help="run the CPU workload")
    arguments = parser.parse_args()
    for variant_figures in measure_variants(EPISODES if arguments.cpu else QWEN3, arguments.steps):
        print(json.dumps(variant_figures), flush=True)
