"""Which devices the trainer ranks and the servers get."""

import pytest

from megarl.core.errors import UserError
from megarl.planning.placement import DeviceSlot, count_ranks, place


@pytest.mark.parametrize(
    ("settings", "started", "ranks", "servers"),
    [
        ("", None, 8, [(0, n) for n in range(8)]),
        ("rollout.tp=4 cluster.nodes=2", None, 16, [(0, 0), (0, 4), (1, 0), (1, 4)]),
        ("rollout.tp=2", 4, 4, [(0, 0), (0, 2)]),
        ("cluster.colocate=false rollout.servers=3", None, 5, [(0, 5), (0, 6), (0, 7)]),
        ("cluster.colocate=false cluster.nodes=2 rollout.tp=4", None, 8, [(1, 0), (1, 4)]),
        ("cluster.colocate=false cluster.nodes=2 rollout.tp=2", 12, 12, [(0, 6), (1, 6)]),
        ("rollout.tp=16 cluster.nodes=4", None, 32, [(0, 0), (2, 0)]),
        ("cluster.colocate=false cluster.nodes=9 rollout.tp=16", None, 40, [(5, 0), (7, 0)]),
        ("cluster.colocate=false cluster.nodes=4 rollout.tp=8", 16, 16, [(0, 4), (2, 4)]),
    ],
)
def test_ranks_and_servers_get_the_expected_devices(settings, started, ranks, servers, configure):
    config = configure(settings)
    placement = place(config, 8, started or count_ranks(config, 8), spread=bool(started))
    assert (len(set(placement.ranks)), placement.servers) == (ranks, tuple(DeviceSlot(*slot) for slot in servers))
    if placement.is_shared:
        assert [r for n in range(len(servers)) for r in placement.ranks_beside(n)] == list(range(ranks))
    else:
        devices = [*placement.ranks, *(d for n in range(len(servers)) for d in placement.server_devices(n))]
        assert len(set(devices)) == len(devices) == 8 * config.cluster.nodes


@pytest.mark.parametrize(
    ("settings", "nodes", "servers"),
    [("", 1, [0, 1, 2, 3]), ("rollout.server_args.nnodes=2", 2, [0, 2]), ("rollout.push=shared_memory", 2, [0, 2])],
)
def test_servers_on_cpus_span_nodes_beside_their_ranks_or_when_asked(settings, nodes, servers, configure):
    placement = place(configure(f"cluster.nodes=4 rollout.tp=2 {settings}"), 0, 4, spread=True)
    assert (placement.server_nodes, [slot.node for slot in placement.servers]) == (nodes, servers)


@pytest.mark.parametrize(
    ("settings", "ep"),
    [
        ("", 1),
        ("rollout.ep=4", 4),
        ("rollout.server_args.ep_size=2", 2),
        ("rollout.server_args.moe_a2a_backend=deepep", 8),
        ("rollout.ep=4 rollout.server_args.enable_eplb=true", 1),
    ],
)
def test_the_placement_says_which_experts_a_server_rank_can_hold(settings, ep, configure):
    assert place(configure(f"rollout.tp=8 {settings}"), 8, 8, spread=True).server_ep == ep


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("cluster.colocate=false", "do not fit beside 8"),
        ("rollout.extra_prompts=1", "need rollout.max_staleness above 0"),
        ("rollout.push=broadcast", "cannot work"),
        ("rollout.tp=16", "do not fit on the devices"),
        ("rollout.tp=12", "do not fit on the devices"),
        ("rollout.tp=6 cluster.nodes=2", "a multiple of 4"),
        ("rollout.tp=8 rollout.server_args.nnodes=3", "must divide rollout.tp=8"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(settings, message, configure):
    with pytest.raises(UserError, match=message):
        place(configure(settings), 8, 8, spread=True)
