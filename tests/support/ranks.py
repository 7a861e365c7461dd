"""Real ranks for tests. CPU ranks are forked from one process that has already imported Megatron."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from megarl.config.load import load_config
from megarl.core.errors import MegarlError
from megarl.core.system.stop import StopRequest
from megarl.launch.devices import describe_machine
from megarl.launch.preflight import prepare_job
from megarl.launch.rank import join_ranks, run_rank
from megarl.launch.resume import with_resume
from megarl.trainer.collectives import run_on_rank_zero

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def run_ranks(count, function, *arguments, seconds=240, on_gpu=False):
    """Run a function on each rank and return the results, or raise the MegarlError that every rank raised."""
    with tempfile.TemporaryDirectory() as scratch:
        context = multiprocessing.get_context("spawn") if on_gpu else _CONTEXT  # CUDA cannot be forked.
        ranks = [
            context.Process(target=_main, args=(scratch, n, count, on_gpu, function, arguments)) for n in range(count)
        ]
        deadline = time.monotonic() + seconds
        try:
            for rank in ranks:
                rank.start()
            while alive := [rank.sentinel for rank in ranks if rank.exitcode is None]:
                assert time.monotonic() < deadline, "the ranks hang"
                multiprocessing.connection.wait(alive, timeout=1)
                assert not any(rank.exitcode for rank in ranks), _crashes(scratch)
            assert not any(rank.exitcode for rank in ranks), _crashes(scratch)
        finally:
            for rank in ranks:
                rank.kill()
        results = [pickle.loads(Path(scratch, f"{n}.result").read_bytes()) for n in range(count)]
    if all(isinstance(result, MegarlError) for result in results):
        raise results[0]
    assert not any(isinstance(result, MegarlError) for result in results), results
    return results


def make_config(folder, settings):
    (folder / "empty.yaml").touch()
    defaults = {"run.dir": folder / "run", "cluster.gpus_per_node": 0}
    return load_config(folder / "empty.yaml", [f"{key}={value}" for key, value in (defaults | settings).items()])


def replay(config, ranks=1, inject=None):
    """Run the real loop on saved rollouts, and return its events. `inject(stop)` first runs on each rank."""
    return run_ranks(ranks, replay_on_this_rank, config, ranks, inject, on_gpu=config.cluster.gpus_per_node != 0)[0]


def replay_on_this_rank(config, ranks, inject):
    events, stop = [], StopRequest(is_deferred=True)
    if inject:
        inject(stop)
    job = run_on_rank_zero(lambda: with_resume(prepare_job(config, _machines(config), ranks), events.append))
    job.folder.path.mkdir(exist_ok=True)
    device = torch.cuda.current_device() if job.on_gpu else job.placement.ranks[dist.get_rank()].device
    run_rank(job, device, None, stop, events.append)
    return events


def _machines(config):
    """Describe this machine with a GPU for each rank if it has fewer, and otherwise return None."""
    wanted = config.cluster.gpus_per_node
    if wanted in (0, "auto") or wanted <= torch.cuda.device_count():
        return None
    return [replace(describe_machine(), gpus=tuple(map(str, range(wanted))))]


def _take_gpu(rank, count):
    """NCCL refuses two ranks on one GPU of a host. As hosts of their own they can share it, and talk over loopback."""
    if count > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    return rank % torch.cuda.device_count()


def _main(scratch, rank, count, on_gpu, function, arguments):
    try:
        local_rank = _take_gpu(rank, count) if on_gpu else rank
        join_ranks(on_gpu, local_rank, 3, init_method=f"file://{scratch}/store", rank=rank, world_size=count)
        result = function(*arguments)
    except MegarlError as error:
        result = error
    except BaseException:
        Path(scratch, f"{rank}.crash").write_text(traceback.format_exc())
        raise
    Path(scratch, f"{rank}.result").write_bytes(pickle.dumps(result))


def _crashes(scratch):
    return "\n".join(path.read_text() for path in Path(scratch).glob("*.crash"))
