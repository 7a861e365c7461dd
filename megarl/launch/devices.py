"""Finding this machine's GPUs, memory, libraries and network address. Only a GPU driver makes it import torch."""

import ctypes
import importlib.metadata
import importlib.util
import os
import runpy
import socket
from dataclasses import replace
from pathlib import Path

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.system.limits import cgroup_memory_limit
from megarl.core.system.network import LOOPBACK
from megarl.planning.hardware import Machine


def describe_machine(gpus_per_node: int | str = "auto", address: str = LOOPBACK) -> Machine:
    """Return this machine's description, with its first `gpus_per_node` GPUs or, for "auto", all visible ones."""
    machine = Machine(
        address,
        host_bytes=min(physical_memory(), cgroup_memory_limit() or physical_memory()),
        has_te=_has_te(),
        has_apex=importlib.util.find_spec("fused_weight_gradient_mlp_cuda") is not None,
        has_fla=importlib.util.find_spec("fla") is not None,
    )
    if gpus_per_node != 0 and has_gpu_driver():
        machine = _with_gpus(machine)
    if isinstance(gpus_per_node, str):
        return machine
    if gpus_per_node > len(machine.gpus):
        raise UserError(
            f"cluster.gpus_per_node={gpus_per_node}, but {len(machine.gpus)} GPUs are visible. Set it to auto; "
            "on a CPU, parallel.dp sets the number of ranks."
        )
    return replace(machine, gpus=machine.gpus[:gpus_per_node])


def physical_memory() -> int:
    """Return the machine's RAM in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def has_gpu_driver() -> bool:
    """Return whether an NVIDIA driver's device file exists, on Linux or in WSL."""
    return any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg"))


def driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the driver supports, or None without a working driver.

    It asks libcuda and not the kernel module, so that NVIDIA's compatibility package counts.
    """
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if status else (version.value // 1000, version.value % 1000 // 10)


def torch_cuda_version() -> tuple[int, int] | None:
    """Return the CUDA version that torch was built for, or None for a CPU build, without importing torch."""
    spec = importlib.util.find_spec("torch")
    version = spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    if not version:
        return None
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def driver_advice(cuda_major: int) -> str:
    """Return the fix for a driver that is too old for CUDA `cuda_major`."""
    return f"Install a driver for CUDA {cuda_major}, or put NVIDIA's cuda-compat package for it on LD_LIBRARY_PATH."


def installed_version(package: str) -> str | None:
    """Return a package's version, or None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def own_address(interface: str | None, peer: str) -> str:
    """Return this machine's IPv4 address on `interface` or, if that is None, on the route to `peer`."""
    if interface is None:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            try:
                probe.connect((peer, 1))  # Sends nothing.
            except OSError as error:
                raise UserError(f"{peer} cannot be reached from {socket.gethostname()}: {error.strerror}.") from error
            return str(probe.getsockname()[0])
    import psutil  # Imported here, because the GPU trainer must run where it is not installed.

    found = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
    if interface not in found:
        raise UserError(
            f"cluster.interface: {socket.gethostname()} has no interface {interface}. Choose one of {', '.join(found)}."
        )
    return found[interface]


def fixed_threads(config: Config) -> int | None:
    """Return the threads per process that `cluster.threads` or OMP_NUM_THREADS sets, or None if neither does."""
    if config.cluster.threads != "auto":
        return config.cluster.threads
    value = os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdigit() else None


def _has_te() -> bool:
    """Return whether Transformer Engine is installed with its torch extension, without its slow import."""
    spec = importlib.util.find_spec("transformer_engine")
    inside = spec and spec.origin and any(Path(spec.origin).parent.glob("**/transformer_engine_torch*.so"))
    return bool(inside or (spec and importlib.util.find_spec("transformer_engine_torch")))


def _with_gpus(machine: Machine) -> Machine:
    """Return `machine` with the GPUs that torch sees. Raise UserError if CUDA cannot be initialised."""
    import torch

    count, names = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if not count:
        return machine
    gpus = tuple(names.split(",")[:count] if names else map(str, range(count)))
    try:
        first = torch.cuda.get_device_properties(0)
    except RuntimeError as error:  # Counting needs only NVML. This is the first call that starts CUDA.
        driver, needed = driver_cuda_version(), torch_cuda_version()
        advice = driver_advice(needed[0]) if driver and needed and driver[0] < needed[0] else "Check `nvidia-smi`."
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise UserError(f"CUDA does not start on {socket.gethostname()}: {reason}. {advice}") from error
    capability = first.major, first.minor
    return replace(machine, gpus=gpus, gpu_name=first.name, gpu_bytes=first.total_memory, capability=capability)
