"""Checks of the folders that a run writes to, the limits that it runs under, and the host's name."""

import os
import resource
import shutil
import socket
import tempfile
from pathlib import Path

from megarl.config.row_sources import row_source
from megarl.config.tasks import task_configs
from megarl.core.files import user_path
from megarl.core.system.limits import cgroup_task_limit, open_file_limit
from megarl.core.system.network import is_loopback
from megarl.engines.sglang.environment import build_environment
from megarl.launch.devices import physical_memory
from megarl.launch.machine_checks.findings import Finding, RunNeeds, fatal
from megarl.planning.memory import GIB

HOSTS_FILE = Path("/etc/hosts")
INFINIBAND = Path("/dev/infiniband")
SHARED_MEMORY = Path("/dev/shm")
# Each of these caches is inside SGLANG_CACHE_DIR unless its own variable is set.
_SGLANG_CACHES = (
    "SGLANG_DG_CACHE_DIR", "SGLANG_CUTE_AOT_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
)  # fmt: skip
_OTHER_FILES = 256  # Files that a worker or a server has open besides its connections.
_TASKS_PER_GPU = 1024  # An estimate of the threads of a rank, a server, a worker and its reward processes.


def temp_folder(needs: RunNeeds) -> Finding:
    """Check that the temp folder is writable."""
    return _writable({"TMPDIR": os.environ.get("TMPDIR") or "/tmp"})


def sglang_cache(needs: RunNeeds) -> Finding:
    """Check that the folders of SGLang's compiled kernels are writable."""
    variables = build_environment()
    folders = {"SGLANG_CACHE_DIR": variables.get("SGLANG_CACHE_DIR", "~/.cache/sglang")}
    return _writable(folders | {n: variables[n] for n in ("SGLANG_JIT_CACHE_DIR", *_SGLANG_CACHES) if variables.get(n)})


def triton_cache(needs: RunNeeds) -> Finding:
    """Check that the trainer's Triton cache is writable. A server's Triton cache is among SGLang's."""
    default = f"{os.environ.get('TRITON_HOME', '~')}/.triton/cache"
    folders = {"TRITON_CACHE_DIR": default, "TORCHINDUCTOR_CACHE_DIR": ""}
    return _writable({name: path for name in folders if (path := os.environ.get(name) or folders[name])})


def hugging_face_cache(needs: RunNeeds) -> Finding:
    """Check that the Hugging Face cache is writable. A read-only cache stops only a run that must download."""
    from huggingface_hub import constants

    def variable(own: str) -> str:
        return own if own in os.environ else "HF_HOME"

    config, name = needs.config, needs.config.model.path
    is_cached = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").is_dir()
    is_local = user_path(name).exists() or name.startswith((".", "/", "~"))
    models = _writable({variable("HF_HUB_CACHE"): constants.HF_HUB_CACHE})
    if models.fix and not is_local and not is_cached:
        return models
    sources = [
        s
        for task in task_configs(config)
        for given in (task.data.train, task.data.eval)
        for s in ([given] if isinstance(given, str) else given or [])
    ]
    if row_source(config).reads_data and any(source.startswith("hf://") for source in sources):
        folder = os.environ.get("HF_DATASETS_CACHE", f"{constants.HF_HOME}/datasets")
        if (data := _writable({variable("HF_DATASETS_CACHE"): folder})).fix:
            return data
    # `megarl doctor` names no model, and warns if none could be downloaded.
    return Finding(models.seen, "" if name else models.fix)


def memory_limit(needs: RunNeeds) -> Finding:
    """Warn if a cgroup allows less host memory than the GPUs have, since the trainer offloads to it."""
    machine, physical = needs.machine, physical_memory()
    if machine.host_bytes >= physical:
        return Finding("none below the machine's memory")
    seen = f"a cgroup allows {machine.host_bytes / GIB:.0f} of {physical / GIB:.0f} GiB"
    if machine.host_bytes >= len(machine.gpus) * machine.gpu_bytes:
        return Finding(seen)
    return Finding(
        f"{seen}, less than the GPUs hold, and the trainer offloads to host memory",
        "Compare it with `megarl plan`. Under Slurm, --mem=0 asks for all of a node's memory.",
    )


def shared_memory(needs: RunNeeds) -> Finding:
    """Check that /dev/shm is writable and, on GPUs, large enough."""
    fix = "Start the container with --ipc host or --shm-size 16g."
    if not SHARED_MEMORY.is_dir():
        return fatal(f"{SHARED_MEMORY} is missing", fix)
    if error := _write_error(SHARED_MEMORY):
        return fatal(f"{SHARED_MEMORY} cannot be written: {error}", fix)
    free = shutil.disk_usage(SHARED_MEMORY).free
    if free >= GIB or not needs.gpu:
        return Finding(f"{free / GIB:.1f} GiB free in {SHARED_MEMORY}")
    # Docker's default is 64 MiB. Ray can use a file on disk instead, but NCCL between several GPUs cannot.
    stops_run = len(needs.machine.gpus) > 1 and free <= 64 * 2**20
    return Finding(f"only {free // 2**20} MiB are free in {SHARED_MEMORY}, for NCCL, Ray and SGLang", fix, stops_run)


def locked_memory(needs: RunNeeds) -> Finding:
    """Warn of a limit on locked memory on a machine with InfiniBand."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding("unlimited")
    if not INFINIBAND.exists():
        return Finding(f"{limit / 2**20:g} MiB, which matters only with InfiniBand")
    return Finding(
        f"{limit / 2**20:g} MiB, and NCCL locks its InfiniBand buffers",
        "Run `ulimit -l unlimited`, or start the container with --ulimit memlock=-1.",
    )


def open_files(needs: RunNeeds) -> Finding:
    """Check that the limit on open files leaves room for a worker's connections to its server."""
    limit = open_file_limit()
    if limit >= needs.concurrency + _OTHER_FILES:
        return Finding(f"{limit} for each process")
    return Finding(
        f"{limit} for each process, and a worker holds up to {needs.concurrency} connections",
        f"Raise the hard limit, `ulimit -Hn`, to {needs.concurrency + _OTHER_FILES}, or lower rollout.concurrency.",
        stops_run=limit < needs.connections + _OTHER_FILES,
    )


def processes(needs: RunNeeds) -> Finding:
    """Warn of a low limit on the number of processes and threads."""
    users = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    limits = [cgroup_task_limit(), None if users == resource.RLIM_INFINITY or os.geteuid() == 0 else users]
    limit, wanted = min(filter(None, limits), default=None), _TASKS_PER_GPU * max(len(needs.machine.gpus), 1)
    if limit is None or limit >= wanted:
        return Finding(f"at most {limit}, including threads" if limit else "unlimited")
    return Finding(
        f"at most {limit} are allowed, and each thread counts as one",
        f"Raise `ulimit -u`, or the container's --pids-limit, to {wanted}.",
    )


def host_name(needs: RunNeeds) -> Finding:
    """Warn if the host's name resolves to a loopback address.

    Only the hosts file is read, since that is where such an address comes from, and DNS can be slow.
    """
    name = socket.gethostname()
    lines = HOSTS_FILE.read_text(errors="replace").splitlines() if HOSTS_FILE.exists() else []
    entries = [line.partition("#")[0].lower().split() for line in lines]
    addresses = [words[0] for words in entries if name.lower() in words[1:]]
    if not (loopback := [address for address in addresses if is_loopback(address)]):
        return Finding(f"{name} is {addresses[0]}" if addresses else f"{name} is not in {HOSTS_FILE}")
    return Finding(
        f"{name} is {loopback[0]} in {HOSTS_FILE}, where other nodes cannot reach it",
        "For several nodes, set cluster.interface, or INTERFACE for the Slurm scripts.",
    )


def _writable(folders: dict[str, str]) -> Finding:
    """Check that folders are writable, and report the first. Each is keyed by the variable that sets it."""
    for variable, folder in folders.items():
        if error := _write_error(user_path(folder)):
            return fatal(f"{user_path(folder)} cannot be written: {error}", f"Set {variable} to a writable folder.")
    return Finding(str(user_path(next(iter(folders.values())))))


def _write_error(folder: Path) -> str | None:
    """Return why a folder cannot be written, or None if it can.

    It writes a temporary file, since permissions show neither a read-only mount nor a full disk.
    """
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"megarl")
    except OSError as error:
        return error.strerror
    return None
