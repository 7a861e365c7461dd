"""Which devices a run gets, and how many ranks. Imports torch only where there is a GPU driver."""

import os
from pathlib import Path

from megarl.config.schema import Config
from megarl.errors import UserError


def visible_gpus() -> tuple[str, ...]:
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
        return ()
    import torch

    count, names = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return tuple(names.split(",")[:count] if names else map(str, range(count)))


def choose_gpus(config: Config) -> tuple[str, ...]:
    wanted = config.cluster.gpus_per_node
    gpus = () if wanted == 0 else visible_gpus()
    if wanted == "auto":
        return gpus
    if wanted > len(gpus):
        raise UserError(
            f"cluster.gpus_per_node={wanted}, but {len(gpus)} GPUs are visible. Set it to auto; "
            "on a CPU, parallel.dp sets the number of ranks."
        )
    return gpus[:wanted]


def count_ranks(config: Config, gpus: int, started: tuple[int, int] | None) -> int | None:
    """`started` is the ranks and the nodes that torchrun gave. None: as many CPU ranks as the layout needs."""
    ranks, nodes = started or (None, 1)
    servers = 0 if config.rollout.replay else config.rollout.servers
    if max(nodes, config.cluster.nodes) > 1 and (servers or not started):
        raise UserError("cluster.nodes above 1 is supported only under torchrun with rollout.replay. Use one node.")
    if nodes != config.cluster.nodes:
        raise UserError(f"cluster.nodes={config.cluster.nodes}, but torchrun started {nodes}. Make them agree.")
    if not gpus:
        return ranks
    if servers and config.cluster.colocate:
        raise UserError(
            "Trainer and servers cannot share GPUs in this release. Set cluster.colocate=false, so that "
            "rollout.servers GPUs serve and the rest train, or cluster.gpus_per_node=0 to use the CPU."
        )
    per_node = ranks // nodes if ranks else max(gpus - servers, 1)
    if per_node + servers > gpus:
        raise UserError(
            f"{per_node} trainer rank(s) and rollout.servers={servers} need {per_node + servers} GPUs, "
            f"and there are {gpus}. Lower either."
        )
    return per_node * nodes


def fixed_threads(config: Config) -> int | None:
    if config.cluster.threads != "auto":
        return config.cluster.threads
    value = os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdigit() else None
