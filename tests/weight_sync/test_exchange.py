"""On real ranks, each exchange delivers exactly the right bytes to the right ranks, and survives a lost server."""

from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megarl.core.errors import ServerLost
from megarl.launch.preflight import prepare_job
from megarl.planning.placement import DeviceSlot, Placement
from megarl.weight_sync.buckets import spec_bytes
from megarl.weight_sync.fp8 import quantize_blocks
from tests.support import oracle
from tests.support.equality import replay_config
from tests.support.ranks import run_ranks

full = pytest.mark.full


def load_policy(config, servers, fp8=False):
    """Return the job and this rank's model. `servers` is their number, TP size and EP size."""
    from megarl.checkpoint.loading import load_model
    from megarl.models.megatron_model import initialize_groups

    (count, tp, ep), ranks = servers, dist.get_world_size()
    job, slots = prepare_job(config, ranks=ranks), tuple(DeviceSlot(0, rank) for rank in range(ranks))
    job = replace(job, placement=Placement(slots, slots[::tp][:count], tp, True, ep))
    job.config.fp8.rollout = fp8
    initialize_groups(job.layout, timedelta(minutes=3))
    return job, load_model(job.model, job.layout, getattr(torch, job.dtype), torch.device("cpu"))


def unpack(exchange):
    """Return each tensor's name and bytes, read as SGLang reads them."""
    found = []
    for specs, flat in exchange:
        for spec, piece in zip(specs, flat.split([spec_bytes(spec) for spec in specs]), strict=True):
            found.append((spec.name, as_bytes(piece.view(getattr(torch, spec.dtype)).view(spec.shape))))
    return found


def as_bytes(tensor):
    return tuple(tensor.shape), tensor.dtype, tensor.flatten().view(torch.uint8).numpy().tobytes()


def exchange_after_an_update(config, servers, fp8):
    from megarl.trainer.gather import stage_tensors
    from megarl.weight_sync.exchange import LeadExchange, SharedExchange

    job, model = load_policy(config, servers, fp8)
    exchanges = LeadExchange(job, model), SharedExchange(job, model)
    for exchange in exchanges:
        list(exchange)
    for _, parameter in model.parameters():
        parameter.data.neg_()
    return *map(unpack, exchanges), [(name, as_bytes(tensor)) for name, tensor in stage_tensors(model)]


@pytest.mark.parametrize(
    ("family", "ranks", "parallel", "servers", "fp8"),
    [
        ("qwen3_moe", 4, "tp=2 pp=2 vpp=2 ep=2", (2, 2, 2), True),
        ("qwen3_moe", 4, "pp=2 ep=2", (1, 4, 4), False),  # The server spans both stages.
        ("qwen3", 4, "tp=2 pp=2", (3, 1, 1), False),  # The embedding is tied, and one rank has no server.
        pytest.param("qwen3_moe", 4, "ep=4", (1, 4, 2), False, marks=full),
        pytest.param("qwen3_moe", 4, "cp=2 ep=2", (2, 2, 1), False, marks=full),
        pytest.param("qwen3_moe", 6, "pp=3 ep=2", (1, 4, 4), True, marks=full),  # The stages' lengths differ.
        pytest.param("qwen2", 4, "tp=4", (2, 2, 1), False, marks=full),  # Ranks share key-value heads.
    ],
)
def test_each_rank_gets_exactly_the_current_weights_that_it_passes_on(
    family, ranks, parallel, servers, fp8, tiny, tmp_path
):
    settings = {f"parallel.{key}": size for key, size in (word.split("=") for word in parallel.split())}
    settings |= {"rollout.bucket_mb": 0.008} | ({"model.dtype": "bfloat16"} if fp8 else {})
    model = tiny(family, dtype=torch.bfloat16) if fp8 else tiny(family)
    results = run_ranks(ranks, exchange_after_an_update, replay_config(tmp_path, model, settings), servers, fp8)
    on_leads, beside_servers, exported = zip(*results, strict=True)

    def expect(tensors, received):
        assert len(received) == len(tensors) and dict(received) == {n: as_bytes(t) for n, t in tensors.items()}

    weights = {name: -tensor for name, tensor in oracle.read_tensors(model).items()}
    expect(weights, [named for rank in exported for named in rank])
    for name in [name for name in weights if fp8 and name.endswith("_proj.weight")]:
        weights[name], weights[f"{name}_scale_inv"] = quantize_blocks(weights[name])
    expect(weights, [named for rank in on_leads for named in rank])
    assert sum(map(bool, on_leads)) == int(settings.get("parallel.pp", 1))

    count, tp, ep = servers
    for rank in range(count * tp):
        part = rank % tp // (tp // ep)  # SGLang's moe_ep_rank.
        others = tuple(f".experts.{expert}." for expert in range(4) if expert // (4 // ep) != part)
        expect({n: t for n, t in weights.items() if not any(other in n for other in others)}, beside_servers[rank])
    assert not any(".layers." in name for rank in beside_servers[count * tp :] for name, _ in rank)


def push_while_a_server_dies(config):
    """Push twice. The second server dies in its third request. Return this rank's number of requests in each push."""
    from megarl.weight_sync import shared_memory

    job, model = load_policy(config, servers=(2, 1, 1))
    shared_memory._make_handle, versions = lambda *_: "handle", []

    def load_handle(server, tp_rank, handle, version):
        versions.append(version)

        def wait():
            if (server, len(versions)) == (1, 3):
                raise ServerLost("An SGLang server died.")

        return SimpleNamespace(wait=wait)

    transport = shared_memory.SharedMemoryTransport(job, SimpleNamespace(load_handle=load_handle), model)
    with pytest.raises(ServerLost):
        transport.send(1)
    transport.send(2)
    return versions.count(1), versions.count(2)


def test_a_server_lost_on_shared_devices_fails_the_push_on_all_ranks_and_the_next_one_works(tiny, tmp_path):
    config = replay_config(tmp_path, tiny(), {"parallel.pp": 2, "rollout.bucket_mb": 0.008})
    (whole, again), beside_the_lost = run_ranks(2, push_while_a_server_dies, config)
    assert whole == again > 5 and beside_the_lost == (3, whole)
