"""Assigning trainer ranks and servers to nodes and devices."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.planning.server_layout import integer_flag, keeps_experts_in_order, named_flags, server_layout


@dataclass(frozen=True)
class DeviceSlot:
    """The device of a trainer rank, or the first device of a server."""

    node: int
    device: int  # The index on its node.


@dataclass(frozen=True)
class Placement:
    """Where each trainer rank and each server runs."""

    ranks: tuple[DeviceSlot, ...]
    servers: tuple[DeviceSlot, ...]
    server_tp: int
    is_shared: bool  # Colocated: the trainer and the servers take turns on the same devices.
    # A server's TP rank r holds no experts but those of consecutive share number r // (server_tp // server_ep).
    # It is 1 where any rank may hold any expert, as when SGLang rebalances them.
    server_ep: int = 1
    server_nodes: int = 1  # A server has the same devices on each of this many consecutive nodes.

    def server_devices(self, server: int) -> list[DeviceSlot]:
        """Return the device of each of a server's TP ranks."""
        return _devices_from(self.servers[server], self.server_tp, self.server_nodes)

    def ranks_beside(self, server: int) -> list[int]:
        """Return the trainer rank on the device of each of a colocated server's TP ranks."""
        return [self._rank_on[device] for device in self.server_devices(server)]

    def max_ranks_per_node(self) -> int:
        """Return the most trainer ranks on any one node."""
        return max((slot.device + 1 for slot in self.ranks), default=0)

    @cached_property
    def _rank_on(self) -> dict[DeviceSlot, int]:
        return {slot: rank for rank, slot in enumerate(self.ranks)}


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
    ep = server_layout(config).ep if keeps_experts_in_order(config) else 1
    if not gpus and not is_shared:  # Servers on CPUs take no devices, so any number fit.
        span = _nodes_spanned(config, devices_per_node=tp)
        if span > nodes:
            raise UserError(f"rollout.server_args.nnodes can be at most cluster.nodes, which is {nodes}.")
        count = nodes // span if rollout.servers == "auto" else rollout.servers
        slots = tuple(DeviceSlot(number % (nodes // span) * span, 0) for number in range(count))
        return Placement(rank_slots, slots, tp, is_shared, ep, span)
    devices = {DeviceSlot(node, device) for node in range(nodes) for device in range(gpus)}
    usable = set(rank_slots) if is_shared else devices - set(rank_slots)
    span = _nodes_spanned(config, max(Counter(slot.node for slot in usable).values(), default=tp))
    free = []
    for node, first in product(range(nodes), range(0, gpus or per_node, tp // span)):
        if usable.issuperset(taken := _devices_from(DeviceSlot(node, first), tp, span)):
            usable.difference_update(taken)
            free.append(taken[0])
    count = max(len(free), 1) if rollout.servers == "auto" else rollout.servers
    if count > len(free):
        where = "on the devices of" if is_shared else "beside"
        raise UserError(
            f"{count} server(s) of rollout.tp={tp} do not fit {where} {ranks} trainer rank(s) on {nodes} node(s) of "
            f"{gpus} GPU(s); {len(free)} do. Change rollout.servers, rollout.tp or cluster.colocate."
        )
    return Placement(rank_slots, tuple(free[:count]), tp, is_shared, ep, span)


def _nodes_spanned(config: Config, devices_per_node: int) -> int:
    """Return the nodes of one server, where a node has `devices_per_node` for the servers. SGLang needs equal parts."""
    tp, asked = config.rollout.tp, integer_flag(named_flags(config.rollout.server_args), "nnodes", 0)
    if asked < 0 or (asked and tp % asked):
        raise UserError(f"rollout.server_args.nnodes={asked} must divide rollout.tp={tp}. Remove it.")
    if not asked and tp > devices_per_node and tp % devices_per_node and config.cluster.nodes > 1:
        raise UserError(
            f"A server of rollout.tp={tp} does not fit on the {devices_per_node} device(s) that a node has for "
            f"servers. To span nodes, set rollout.tp to a multiple of {devices_per_node}."
        )
    return asked or max(tp // devices_per_node, 1)


def _devices_from(first: DeviceSlot, tp: int, nodes: int) -> list[DeviceSlot]:
    """Return the devices of a server that begins at `first`, in the order of its TP ranks."""
    return [DeviceSlot(first.node + node, first.device + n) for node in range(nodes) for n in range(tp // nodes)]


def _is_shared(config: Config, on_gpu: bool) -> bool:
    """Return whether the trainer and the servers share devices, and refuse settings that contradict that."""
    push, colocate = config.rollout.push, config.cluster.colocate
    if on_gpu and push == ("broadcast" if colocate else "shared_memory"):
        raise UserError(f"rollout.push={push} cannot work with cluster.colocate={str(colocate).lower()}. Use auto.")
    is_shared = colocate if on_gpu else push == "shared_memory"
    if config.rollout.extra_prompts != "auto" and not (is_shared and config.rollout.max_staleness):
        raise UserError(
            "rollout.extra_prompts is for partial rollouts, which need rollout.max_staleness above 0 and servers that "
            "share the trainer's devices. Remove it."
        )
    return is_shared
