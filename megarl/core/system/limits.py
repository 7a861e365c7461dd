"""Reading the kernel's limits for this process: its cgroups' limits, and the limit on open files."""

import resource
from collections.abc import Iterator
from pathlib import Path

OWN_PROCESS = Path("/proc/self")
_MOST_OPEN_FILES = 2**20  # Some containers allow a billion, and some programs close each one in a loop.


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files, for this process and its children.

    Each request in flight holds a connection, and the usual soft limit is only 1,024.
    """
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_file_limit(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def open_file_limit() -> int:
    """Return the limit that holds after `raise_open_file_limit`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(soft, min(hard, _MOST_OPEN_FILES))


def cgroup_memory_limit(process: Path = OWN_PROCESS) -> int | None:
    """Return the lowest limit on the process's cgroup and its ancestors, in bytes."""
    folders = list(_cgroup_folders("memory", process))
    limits = [_read(folder / name) for folder in folders for name in ("memory.max", "memory.limit_in_bytes")]
    # Version 1 also reports the limit of ancestors that a container does not see.
    statistics = [line.split() for folder in folders for line in _read(folder / "memory.stat").splitlines()]
    return _lowest(limits + [words[1] for words in statistics if words[0] == "hierarchical_memory_limit"])


def cgroup_task_limit(process: Path = OWN_PROCESS) -> int | None:
    """Return the lowest limit on processes and threads in the process's cgroup and its ancestors."""
    return _lowest([_read(folder / "pids.max") for folder in _cgroup_folders("pids", process)])


def _cgroup_folders(controller: str, process: Path) -> Iterator[Path]:
    """Yield the folders of the process's cgroup and of its visible ancestors, for both versions of cgroups."""
    groups = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(process / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        (root, mount_point), (kind, *_, options) = mount.split()[3:5], source.split()
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container's mount starts at the container's own cgroup.
            inside = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            yield from (Path(mount_point) / path for path in (inside, *inside.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _lowest(limits: list[str]) -> int | None:
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)
