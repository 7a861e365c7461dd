"""Assigning trainer ranks and servers to nodes and devices."""

from dataclasses import dataclass

from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config
from megarl.core.errors import UserError


@dataclass(frozen=True)
class DeviceSlot:
    """The device of a trainer rank, or the first of a server's `rollout.tp` consecutive devices."""

    node: int
    device: int  # The index on its node.


@dataclass(frozen=True)
class Placement:
    """Where each trainer rank and each server runs."""

    ranks: tuple[DeviceSlot, ...]
    servers: tuple[DeviceSlot, ...]
    server_tp: int
    is_shared: bool  # Colocated: the trainer and the servers take turns on the same devices.

    def ranks_beside(self, server: int) -> list[int]:
        """Return the trainer rank on each device of a colocated server."""
        slot = self.servers[server]
        return [self.ranks.index(DeviceSlot(slot.node, slot.device + n)) for n in range(self.server_tp)]

    def max_ranks_per_node(self) -> int:
        """Return the most trainer ranks on any one node."""
        return max((slot.device + 1 for slot in self.ranks), default=0)


def count_ranks(config: Config, gpus: int) -> int | None:
    """Return how many trainer ranks to start on nodes with `gpus` GPUs each.

    Without GPUs the result is None, which means as many as the layout needs.
    """
    rollout, total = config.rollout, gpus * config.cluster.nodes
    if not gpus or not needs_engines(config) or config.cluster.colocate:
        return total or None
    servers = max(total // 2 // rollout.tp, 1) if rollout.servers == "auto" else rollout.servers
    return max(total - servers * rollout.tp, 1)


def place(config: Config, gpus: int, ranks: int, spread: bool) -> Placement:
    """Assign `ranks` trainer ranks and the servers to nodes with `gpus` GPUs each, or raise UserError.

    With `spread`, every node gets the same number of ranks, as under torchrun. Otherwise ranks fill node by node.
    """
    rollout, nodes, tp = config.rollout, config.cluster.nodes, config.rollout.tp
    if (spread or not gpus) and ranks % nodes:
        raise UserError(f"{ranks} trainer rank(s) cannot be spread over cluster.nodes={nodes}. Raise parallel.dp.")
    per_node = ranks // nodes if spread or not gpus else gpus
    if gpus and (per_node > gpus or ranks > gpus * nodes):
        raise UserError(f"{ranks} trainer ranks need as many GPUs, and there are {gpus * nodes}.")
    rank_slots = tuple(DeviceSlot(*divmod(rank, per_node)) for rank in range(ranks))
    if not needs_engines(config):
        return Placement(rank_slots, (), tp, is_shared=False)
    is_shared = bool(ranks) and _is_shared(config, bool(gpus))
    if not gpus and not is_shared:
        count = nodes if rollout.servers == "auto" else rollout.servers
        return Placement(rank_slots, tuple(DeviceSlot(number % nodes, 0) for number in range(count)), tp, is_shared)
    devices = {DeviceSlot(node, device) for node in range(nodes) for device in range(gpus)}
    usable = set(rank_slots) if is_shared else devices - set(rank_slots)
    free = [
        DeviceSlot(node, first)
        for node in range(nodes)
        for first in range(0, gpus or per_node, tp)
        if all(DeviceSlot(node, first + n) in usable for n in range(tp))
    ]
    count = max(len(free), 1) if rollout.servers == "auto" else rollout.servers
    if count > len(free):
        where = "on the devices of" if is_shared else "beside"
        raise UserError(
            f"{count} server(s) of rollout.tp={tp} do not fit {where} {ranks} trainer rank(s) on {nodes} node(s) of "
            f"{gpus} GPU(s); {len(free)} do. Change rollout.servers, rollout.tp or cluster.colocate."
        )
    return Placement(rank_slots, tuple(free[:count]), tp, is_shared)


def _is_shared(config: Config, on_gpu: bool) -> bool:
    """Return whether the trainer and the servers share devices, and refuse settings that contradict that."""
    push, colocate = config.rollout.push, config.cluster.colocate
    if on_gpu and push == ("broadcast" if colocate else "shared_memory"):
        raise UserError(f"rollout.push={push} cannot work with cluster.colocate={str(colocate).lower()}. Use auto.")
    is_shared = colocate if on_gpu else push == "shared_memory"
    if is_shared and config.rollout.max_staleness:
        raise UserError(
            "rollout.max_staleness needs servers that run while the trainer does. "
            f"Set {'cluster.colocate=false' if on_gpu else 'rollout.push=auto'}."
        )
    return is_shared
