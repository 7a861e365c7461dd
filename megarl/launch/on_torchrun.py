"""The torchrun launcher. The ranks exist already, and the first on each node starts Ray for the rollouts."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from megarl.config.schema import Config
from megarl.core.errors import MegarlError, RunError, UserError
from megarl.core.records import Event
from megarl.core.system.network import LOOPBACK, is_loopback
from megarl.core.system.stop import StopRequest
from megarl.launch.devices import describe_machine, own_address
from megarl.launch.machine_checks.checks import check_machine
from megarl.launch.preflight import prepare_job
from megarl.launch.rank import join_ranks, run_rank
from megarl.launch.ray_cluster import connected, import_ray, private_ray, ray_node
from megarl.launch.reservation import running_coordinator
from megarl.launch.session import run_session
from megarl.planning.job import Job
from megarl.rollout.driver_env import use_interface_of
from megarl.tracking.logs import output_to
from megarl.trainer.collectives import gather_all, is_rank_zero, run_on_all_ranks, run_on_rank_zero, wait_for_rank_zero

if TYPE_CHECKING:
    from megarl.rollout.coordinator import CoordinatorHandle

_NAMESPACE, _COORDINATOR = "megarl", "coordinator"
# Ray's processes, and the servers that they start, would take these for their own rendezvous.
_TORCHRUN_VARIABLES = (
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_",
)  # fmt: skip


def train_on_torchrun(config: Config, stop: StopRequest) -> None:
    """Run this process as one of the ranks that torchrun started, and return when the run has finished."""
    ranks, local_rank, cluster = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"]), config.cluster
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if cluster.address or config.run.max_restarts:
        raise UserError(
            "cluster.address and run.max_restarts do not work under torchrun. Remove them, or run "
            "`megarl train` directly. For restarts, torchrun has --max-restarts."
        )
    address = LOOPBACK if per_node == ranks else _address_for_peers(cluster.interface, os.environ["MASTER_ADDR"])
    machine = describe_machine(cluster.gpus_per_node, address)
    if 0 < len(machine.gpus) < per_node:
        raise UserError(
            f"torchrun started {per_node} ranks on a node with {len(machine.gpus)} GPU(s). Lower --nproc-per-node."
        )
    use_interface_of(address)
    join_ranks(bool(machine.gpus), local_rank, cluster.timeout_minutes)
    for name in [name for name in os.environ if name.startswith(_TORCHRUN_VARIABLES)]:
        del os.environ[name]
    with _destroy_group_on_error():
        warnings = run_on_all_ranks(lambda: check_machine(config, machine) if local_rank == 0 else [])
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    machines = gather_all(machine)[::per_node]

    with ExitStack() as stack:
        report: Callable[[Event], None] = stop.defer_once_running

        def open_run() -> Job:
            nonlocal report
            job, report = stack.enter_context(run_session(prepare_job(config, machines, ranks), stop, "rank-0"))
            return job

        with _destroy_group_on_error():
            job = wait_for_rank_zero(open_run)  # It may download the model.
        if not is_rank_zero():
            stack.enter_context(output_to(job.folder.log(f"rank-{dist.get_rank()}")))
        coordinator = _connect(job, address, stack) if job.placement.servers else None
        run_rank(job, local_rank, coordinator, stop, report)
        dist.barrier()
    dist.destroy_process_group()


@contextmanager
def _destroy_group_on_error() -> Iterator[None]:
    """Destroy the process group if the block raises an error on all ranks.

    Otherwise a gloo thread may still be freeing tensors when Python exits, which aborts the process.
    """
    try:
        yield
    except MegarlError as error:
        if error.is_on_all_ranks:
            dist.destroy_process_group()
        raise


def _address_for_peers(interface: str | None, head: str) -> str:
    """Return the address at which other nodes can reach this one, given the first node's name `head`."""
    address = own_address(interface, head)
    is_chosen_by_user = interface or is_loopback(head)  # As for several "nodes" on one machine.
    if is_loopback(address) and not is_chosen_by_user:
        raise UserError(
            f"The first node's name, {head}, resolves to a loopback address, which no other node can reach. Set "
            "cluster.interface to the network between the nodes, or correct the name's line in /etc/hosts."
        )
    return address


def _connect(job: Job, address: str, stack: ExitStack) -> "CoordinatorHandle":
    """Start a private Ray cluster across the nodes and the coordinator on it, and return the coordinator's handle.

    Every rank calls this. What it starts is stopped when `stack` closes.
    """

    def start_head() -> tuple[str, str]:
        ray = stack.enter_context(private_ray(_NAMESPACE, address))
        return ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"]

    def start_coordinator() -> None:
        stack.enter_context(running_coordinator(job, _wait_for_nodes(ray, job), _COORDINATOR))

    head, token = run_on_rank_zero(start_head)
    ray, slot = import_ray(token, on_loopback=address == LOOPBACK), job.placement.ranks[dist.get_rank()]
    if slot.node > 0 and slot.device == 0:  # The first rank on each of the other nodes.
        stack.enter_context(ray_node(head, token, address))
    run_on_rank_zero(start_coordinator)
    if not is_rank_zero():
        stack.enter_context(connected(ray, head, _NAMESPACE, address))
    return ray.get_actor(_COORDINATOR)


def _wait_for_nodes(ray: Any, job: Job) -> tuple[Any, ...]:
    """Wait until Ray runs on every machine, and return a scheduling strategy that pins an actor to each."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    deadline = time.monotonic() + 30 * job.config.cluster.timeout_minutes  # Half of the other ranks' timeout.
    while True:
        ids = {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}
        if not (missing := [machine.address for machine in job.machines if machine.address not in ids]):
            return tuple(NodeAffinitySchedulingStrategy(ids[machine.address], soft=False) for machine in job.machines)
        if time.monotonic() > deadline:
            raise RunError(f"Ray did not start on {', '.join(missing)}. See the log of the first rank there.")
        time.sleep(0.2)
