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
    ],
)
def test_ranks_and_servers_get_the_expected_devices(settings, started, ranks, servers, configure):
    config = configure(settings)
    placement = place(config, 8, started or count_ranks(config, 8), spread=bool(started))
    assert (len(set(placement.ranks)), placement.servers) == (ranks, tuple(DeviceSlot(*slot) for slot in servers))
    if placement.is_shared:
        assert [r for n in range(len(servers)) for r in placement.ranks_beside(n)] == list(range(ranks))
    else:
        assert not set(placement.ranks) & set(placement.servers)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("cluster.colocate=false", "do not fit beside 8"),
        ("rollout.max_staleness=1", "cluster.colocate=false"),
        ("rollout.push=broadcast", "cannot work"),
        ("rollout.tp=16", "do not fit on the devices"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(settings, message, configure):
    with pytest.raises(UserError, match=message):
        place(configure(settings), 8, 8, spread=True)
