"""Gives a Ray actor on any machine the launcher's working directory, import path and environment variables."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from megarl.core.system.limits import raise_open_file_limit
from megarl.core.system.processes import die_with_parent
from megarl.engines.sglang.allocator import SHARED_GPUS_VARIABLE, remove_expandable_segments
from megarl.tracking.logs import redirect_output

# These variables describe a machine or a process and not the run, so they are not passed on.
_LOCAL_NAMES = ("PATH", "HOME", "HOSTNAME", "PWD", "OLDPWD", "SHLVL", "TMPDIR", "USER", "LOGNAME", "_")
_LOCAL_PREFIXES = (
    "CUDA_VISIBLE",
    "NVIDIA_",
    "LD_",
    "RAY_",
    "SLURM",
    "PMI",
    "OMPI_",
    "SSH_",
    "XDG_",
    "GLOO_SOCKET",
    "NCCL_SOCKET",
)


@dataclass(frozen=True)
class DriverEnv:
    """A copy of the launcher's environment, which is passed to each actor as an argument.

    Ray's own `runtime_env` is not used, since Ray would write it to its logs, API keys included.
    """

    folder: Path
    import_path: list[str]
    variables: dict[str, str] = field(repr=False)

    @classmethod
    def here(cls) -> "DriverEnv":
        """Return this process's environment."""
        names = [name for name in os.environ if name not in _LOCAL_NAMES and not name.startswith(_LOCAL_PREFIXES)]
        return cls(Path.cwd(), list(sys.path), {name: os.environ[name] for name in names})

    def adopt(self) -> None:
        """Apply the launcher's directory, import path and variables to this process. Its other variables stay."""
        os.chdir(self.folder)
        sys.path += [folder for folder in self.import_path if folder not in sys.path]
        os.environ.update(self.variables)

    def enter(self, log: Path, address: str, gpus: Sequence[str]) -> None:
        """Set up an actor's process: adopt the environment, select its GPUs and network interface, and log to `log`."""
        die_with_parent()
        raise_open_file_limit()  # A node that `ray start` started has the limit of its shell.
        self.adopt()
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if SHARED_GPUS_VARIABLE in self.variables:
            remove_expandable_segments(os.environ)
        use_interface_of(address)
        redirect_output(log)


def use_interface_of(address: str) -> None:
    """Point gloo and NCCL at the network interface that has this IP address, unless the user has chosen one."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ[name] = os.environ.get(name) or interface
