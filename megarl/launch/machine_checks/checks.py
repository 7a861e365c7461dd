"""The list of machine checks, and running them. `megarl doctor` shows them all, and a run makes those it needs."""

import os
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple

from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.system.limits import raise_open_file_limit
from megarl.engines.sglang.allocator import EXPANDABLE_SEGMENTS, SHARED_GPUS_VARIABLE, remove_expandable_segments
from megarl.launch.devices import describe_machine, has_gpu_driver
from megarl.launch.machine_checks import resources, software
from megarl.launch.machine_checks.findings import Finding, RunNeeds
from megarl.planning.hardware import Machine


class Check(NamedTuple):
    """A named check: `inspect` examines the machine, and `is_needed` says whether a given run depends on the result."""

    name: str
    inspect: Callable[[RunNeeds], Finding]
    is_needed: Callable[[RunNeeds], object]


CHECKS = (
    # A broken driver reports no GPUs, so it also matters to a run with cluster.gpus_per_node=auto that found none.
    Check("GPU driver", software.driver, lambda n: n.gpu or (n.config.cluster.gpus_per_node and has_gpu_driver())),
    Check("CUDA toolkit", software.cuda_toolkit, lambda n: n.gpu_servers),
    Check("CUDA runtime", software.cuda_runtime, lambda n: n.shared_gpus),
    Check("C++ compiler", software.cxx_compiler, lambda n: n.gpu_servers),
    Check("C compiler", software.c_compiler, lambda n: n.gpu_servers or n.gpu_trainer),
    Check("ninja", software.ninja, lambda n: n.gpu_servers),
    Check("allocator", software.allocator, lambda n: n.shared_gpus),
    Check("TE extension", software.te_extension, lambda n: n.gpu_trainer),
    Check("temp folder", resources.temp_folder, lambda n: True),
    Check("SGLang cache", resources.sglang_cache, lambda n: n.sglang),
    Check("Triton cache", resources.triton_cache, lambda n: n.gpu_trainer),
    Check("Hugging Face cache", resources.hugging_face_cache, lambda n: True),
    Check("memory limit", resources.memory_limit, lambda n: n.shared_gpus),
    Check("shared memory", resources.shared_memory, lambda n: n.gpu or needs_engines(n.config)),
    Check("locked memory", resources.locked_memory, lambda n: n.gpu and n.config.cluster.nodes > 1),
    Check("open files", resources.open_files, lambda n: n.sglang),
    Check("processes", resources.processes, lambda n: n.gpu),
    # A run checks the sandbox as it loads the reward, which no setting can turn into a warning.
    Check("code sandbox", software.code_sandbox, lambda n: False),
    # Only `megarl doctor` shows this. In a run, the launcher itself refuses a head on a loopback address.
    Check("host name", resources.host_name, lambda n: False),
)


def check_machine(config: Config, machine: Machine, trains: bool = True) -> list[str]:
    """Check the machine that this process runs on, which `machine` describes, in the current environment.

    Raise one UserError for all problems that would stop the run. Otherwise return the others as warnings.
    """
    needs, host = RunNeeds(config, machine, trains), socket.gethostname()
    findings = {check.name: check.inspect(needs) for check in CHECKS if check.is_needed(needs)}
    problems = {f"{name} on {host}: {found.seen}. {found.fix}": found for name, found in findings.items() if found.fix}
    errors = [text for text, found in problems.items() if found.stops_run]
    if errors and config.cluster.site_checks == "error":
        raise UserError("\n".join([*errors, "If a check is mistaken, set cluster.site_checks=warn."]))
    return list(problems)


def check_local_machine(config: Config, trains: bool = True) -> None:
    """Check this machine and print its warnings, if the run uses no other. Otherwise the launcher checks each node."""
    if config.cluster.nodes == 1 and not config.cluster.address:
        for warning in check_machine(config, describe_machine(config.cluster.gpus_per_node), trains):
            print(f"warning: {warning}", file=sys.stderr)


def prepare_process(config: Config) -> list[str]:
    """Set the launcher's limits and allocator variables, and return notices about what was changed.

    Call it before torch is imported or any process is started.
    """
    raise_open_file_limit()
    cluster = config.cluster
    may_have_gpus = cluster.gpus_per_node != 0 and (cluster.address or has_gpu_driver())
    if not may_have_gpus or not cluster.colocate or not needs_engines(config):
        return []
    os.environ[SHARED_GPUS_VARIABLE] = "1"
    return [
        f"{EXPANDABLE_SEGMENTS} is left out of {name}: it cannot work where the trainer and the servers share GPUs."
        for name in remove_expandable_segments(os.environ)
    ]
