"""Which devices the ranks and the servers take."""

from dataclasses import dataclass

from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config
from megarl.core.errors import UserError


@dataclass(frozen=True)
class DeviceSlot:
    node: int
    device: int  # Counted on its node. A server takes `rollout.tp` of them from this one on.


@dataclass(frozen=True)
class Placement:
    ranks: tuple[DeviceSlot, ...]
    servers: tuple[DeviceSlot, ...]
    server_tp: int
    is_shared: bool  # Trainer and servers take turns in the same memory.

    def ranks_beside(self, server: int) -> list[int]:
        """The rank on each of a sharing server's devices."""
        seat = self.servers[server]
        return [self.ranks.index(DeviceSlot(seat.node, seat.device + n)) for n in range(self.server_tp)]

    def busiest_node(self) -> int:
        return max((seat.device + 1 for seat in self.ranks), default=0)


def count_ranks(config: Config, gpus: int) -> int | None:
    """For a launcher that may start any number on nodes of `gpus` each. None: as many as a CPU layout needs."""
    rollout, total = config.rollout, gpus * config.cluster.nodes
    if not gpus or not needs_engines(config) or config.cluster.colocate:
        return total or None
    servers = max(total // 2 // rollout.tp, 1) if rollout.servers == "auto" else rollout.servers
    return max(total - servers * rollout.tp, 1)


def place(config: Config, gpus: int, ranks: int, spread: bool) -> Placement:
    """With `spread`, every node has the same number of ranks, as under torchrun. Otherwise they fill node by node."""
    rollout, nodes, tp = config.rollout, config.cluster.nodes, config.rollout.tp
    if (spread or not gpus) and ranks % nodes:
        raise UserError(f"{ranks} trainer rank(s) cannot be spread over cluster.nodes={nodes}. Raise parallel.dp.")
    per_node = ranks // nodes if spread or not gpus else gpus
    if gpus and (per_node > gpus or ranks > gpus * nodes):
        raise UserError(f"{ranks} trainer ranks need as many GPUs, and there are {gpus * nodes}.")
    seats = tuple(DeviceSlot(*divmod(rank, per_node)) for rank in range(ranks))
    if not needs_engines(config):
        return Placement(seats, (), tp, is_shared=False)
    is_shared = bool(ranks) and _is_shared(config, bool(gpus))
    if not gpus and not is_shared:
        count = nodes if rollout.servers == "auto" else rollout.servers
        return Placement(seats, tuple(DeviceSlot(number % nodes, 0) for number in range(count)), tp, is_shared)
    devices = {DeviceSlot(node, device) for node in range(nodes) for device in range(gpus)}
    usable = set(seats) if is_shared else devices - set(seats)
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
    return Placement(seats, tuple(free[:count]), tp, is_shared)


def _is_shared(config: Config, on_gpu: bool) -> bool:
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
