"""Getting the machines for a run that Ray starts: this one, or nodes reserved in a running cluster."""

import contextlib
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megarl.config.schema import Config
from megarl.core.errors import RunError, UserError
from megarl.core.system.network import is_loopback
from megarl.launch.devices import describe_machine, own_address
from megarl.launch.machine_checks.checks import check_machine
from megarl.launch.ray_cluster import connected, import_ray, private_ray
from megarl.planning.hardware import Machine
from megarl.planning.job import Job
from megarl.rollout.driver_env import DriverEnv

if TYPE_CHECKING:
    from megarl.rollout.coordinator import CoordinatorHandle


@dataclass(frozen=True)
class Reservation:
    """The machines that a run may use, and how to schedule an actor on each."""

    machines: list[Machine] | None = None  # None: this machine alone, with no Ray running yet.
    nodes: tuple[Any, ...] = ("DEFAULT",)  # Ray's scheduling strategy for each machine.


@contextlib.contextmanager
def reserve(config: Config, trains: bool = True) -> Iterator[Reservation]:
    """Reserve and check `cluster.nodes` nodes of the cluster at `cluster.address`, or else yield this machine.

    `trains` is false for an evaluation, whose nodes are not checked for what only a trainer needs.
    """
    cluster = config.cluster
    if not cluster.address:
        yield Reservation()
        return
    with connected(import_ray(), cluster.address, uuid.uuid4().hex) as ray:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        from megarl.rollout.ray_calls import ray_result

        gpus = _wait_for_nodes(ray, config)
        group = ray.util.placement_group([{"GPU": gpus} if gpus else {"CPU": 1}] * cluster.nodes, "STRICT_SPREAD")
        if not group.wait(60 * cluster.timeout_minutes):
            raise RunError(
                f"{cluster.nodes} node(s) with {gpus} GPU(s) did not become free within cluster.timeout_minutes. "
                "Stop the cluster's other jobs, or raise the timeout."
            )
        nodes = tuple(PlacementGroupSchedulingStrategy(group, number) for number in range(cluster.nodes))
        describe = ray.remote(num_cpus=0, num_gpus=gpus, max_calls=1)(_describe_node)
        arguments = config, gpus, trains, DriverEnv.here()
        described = ray_result([describe.options(scheduling_strategy=node).remote(*arguments) for node in nodes])
        machines = [machine for machine, _ in described]
        for warning in (warning for _, warnings in described for warning in warnings):
            print(f"warning: {warning}", file=sys.stderr)
        if len({is_loopback(machine.address) for machine in machines}) > 1:
            raise UserError(
                "One of Ray's nodes has a loopback address, where no other node can reach it. Set cluster.interface "
                "to the network between the nodes."
            )
        yield Reservation(machines, nodes)


@contextlib.contextmanager
def running_ray(job: Job, reservation: Reservation) -> "Iterator[CoordinatorHandle | None]":
    """Start Ray unless a cluster is reserved, and yield the coordinator's handle, or None for a job without engines."""
    with contextlib.nullcontext() if reservation.machines else private_ray("megarl"):
        if reservation.machines:
            _check_shared_files(job, reservation)
        with running_coordinator(job, reservation.nodes) as coordinator:
            yield coordinator


@contextlib.contextmanager
def running_coordinator(
    job: Job, nodes: tuple[Any, ...], name: str | None = None
) -> "Iterator[CoordinatorHandle | None]":
    """Run the coordinator and its workers within the block, and yield its handle, or None for a job without engines."""
    if not job.placement.servers:
        yield None
        return
    import ray

    from megarl.rollout.coordinator import start_coordinator

    coordinator = start_coordinator(job, nodes, name)
    try:
        coordinator.open.remote()  # It reads the data while the ranks import Megatron.
        yield coordinator
    finally:
        ray.wait([coordinator.stop.remote()], timeout=3)


def _wait_for_nodes(ray: Any, config: Config) -> int:
    """Wait until enough nodes have joined the cluster, and return the number of GPUs to take on each."""
    cluster, deadline = config.cluster, time.monotonic() + 60 * config.cluster.timeout_minutes
    while True:
        counts = sorted((int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]), reverse=True)
        gpus = counts[0] if cluster.gpus_per_node == "auto" else cluster.gpus_per_node
        if (found := sum(count >= gpus for count in counts)) >= cluster.nodes:
            return gpus
        if time.monotonic() > deadline:
            raise UserError(f"cluster.nodes={cluster.nodes}, but only {found} with {gpus} GPU(s) joined the cluster.")
        time.sleep(0.5)


def _describe_node(config: Config, gpus: int, trains: bool, driver_env: DriverEnv) -> tuple[Machine, list[str]]:
    """Describe and check the node that this Ray task runs on, and return its warnings too.

    The checks see the environment variables that the run's actors will have.
    """
    import ray

    if not driver_env.folder.is_dir():
        raise UserError(
            f"{socket.gethostname()} has no {driver_env.folder}. Start the run from a folder that all nodes share."
        )
    driver_env.adopt()
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
    interface = config.cluster.interface
    machine = describe_machine(gpus, own_address(interface, "") if interface else ray.util.get_node_ip_address())
    return machine, check_machine(config, machine, trains)


def _check_shared_files(job: Job, reservation: Reservation) -> None:
    """Raise UserError unless every node can see the model and the run's folder."""
    import ray

    paths = {"model.path": job.model.path, "run.dir": job.folder.path.resolve()}
    missing = ray.remote(num_cpus=0)(lambda: [key for key, path in paths.items() if not path.exists()])
    found = ray.get([missing.options(scheduling_strategy=node).remote() for node in reservation.nodes])
    for machine, keys in zip(job.machines, found, strict=True):
        if keys:
            raise UserError(
                f"{keys[0]}: {machine.address} cannot see {paths[keys[0]]}. Put it on a shared file system."
            )
