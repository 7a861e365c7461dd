"""Time how long training waits for a checkpoint, on a random model of SmolLM2-135M's architecture in float32.

A replay of tiny steps saves after each. The next rollout arrives only when the checkpoint is complete, as a real one
takes longer than a write. The last step's checkpoint is one that the run has to wait for.
"""

import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch.multiprocessing
from transformers import AutoConfig, AutoModelForCausalLM

from megarl.config.load import load_config
from megarl.core.records import Event, Notice, Phase
from megarl.core.system.stop import StopRequest
from megarl.launch.preflight import prepare_job
from megarl.launch.rank import join_ranks, run_rank
from tools.benchmarks.figures import format_range

_ARCHITECTURE = {
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
}  # fmt: skip
_ROWS = [{"group": 0, "prompt_ids": [1, 2], "output_ids": [3 + n], "reward": n} for n in range(2)]


def measure_all(steps: int) -> Iterator[str]:
    """Yield the times of the first save, of `steps` later ones and of the last, on one rank and on two replicas."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **_ARCHITECTURE))
        model.save_pretrained(folder / "model")
        del model
        for step in range(1, steps + 3):
            (folder / f"step-{step:06d}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in _ROWS))
        for ranks in (1, 2):
            (run := folder / f"run-{ranks}").mkdir()
            (run / "conf.yaml").touch()
            torch.multiprocessing.spawn(_run_rank, (ranks, run), nprocs=ranks)
            (first, *later, last), complete = json.loads((run / "seconds.json").read_text())
            shards = list(run.glob("checkpoints/*/*.distcp"))
            sizes = " + ".join(f"{path.stat().st_size / 1e6:,.0f}" for path in sorted(shards))
            yield (
                f"{ranks} rank(s), {sizes} MB: training waits {first:.2f} s for the first checkpoint, "
                f"{format_range(later, '.2f')} s for later ones, and {last:.2f} s for the last. "
                f"Before the last, one is complete after {format_range(complete[:-1], '.2f')} s"
            )


class _SaveTimer:
    """Times each save from rank 0's events: until the loop goes on, and until the checkpoint is announced."""

    def __init__(self) -> None:
        self.waited: list[float] = []
        self.complete: list[float] = []
        self._started, self._is_saving, self._saved = 0.0, False, threading.Event()

    def report(self, event: Event) -> None:
        match event:
            case Phase("save", step, _) if step:
                self._started, self._is_saving = time.perf_counter(), True
            case Phase() if self._is_saving:
                self.waited.append(time.perf_counter() - self._started)
                self._saved.wait(600)
                self._saved.clear()
                self._is_saving = False
            case Notice(text, _) if text.startswith("saved "):
                self.complete.append(time.perf_counter() - self._started)
                self._saved.set()


def _run_rank(rank: int, ranks: int, run: Path) -> None:
    settings = [f"model.path={run.parent}/model", f"rollout.replay={run.parent}", f"run.dir={run}"]
    settings += ["run.save_every=1", "checkpoint.keep=1", "cluster.gpus_per_node=0"]
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=str(max(len(os.sched_getaffinity(0)) // ranks, 1)))
    job, timer = prepare_job(load_config(run / "conf.yaml", settings), ranks=ranks), _SaveTimer()
    join_ranks(False, rank, 10, init_method=f"file://{run}/store", rank=rank, world_size=ranks)
    run_rank(job, rank, None, StopRequest(), timer.report if rank == 0 else lambda _: None)
    torch.distributed.destroy_process_group()
    if rank == 0:
        (run / "seconds.json").write_text(json.dumps([timer.waited, timer.complete]))
