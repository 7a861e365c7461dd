"""The environment variables of an SGLang server."""

import importlib.util
import os
import sys
from pathlib import Path

from megarl.core.system.network import LOOPBACK
from megarl.engines.interface import EngineSettings
from megarl.engines.sglang.allocator import remove_expandable_segments


def server_environment(settings: EngineSettings) -> dict[str, str]:
    """Return the variables that a server starts with."""
    variables = build_environment() | {
        "CUDA_VISIBLE_DEVICES": ",".join(settings.gpus),
        "OMP_NUM_THREADS": str(settings.threads),
        "SGLANG_HOST_IP": LOOPBACK,  # Otherwise SGLang connects to a public IP address to learn its own.
        **dict.fromkeys(("no_proxy", "NO_PROXY"), LOOPBACK),  # The server also calls itself.
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    }
    variables.pop("SGLANG_FP8_IGNORED_LAYERS", None)  # The server would skip layers that the push quantizes.
    if settings.model.architecture.linear_attention:
        variables["SGLANG_MAMBA_CONV_DTYPE"] = settings.dtype  # It would be bfloat16 for any model.
    if settings.spans_nodes:
        own_address = settings.addresses[settings.node_rank]
        variables |= dict.fromkeys(("SGLANG_HOST_IP", "SGLANG_ZMQ_SOURCE_IP"), own_address)
        # The attention ranks' sockets unpickle what they receive, so they admit only this server's nodes.
        variables["SGLANG_ZMQ_ALLOWED_PEERS"] = ",".join(settings.addresses)
    if settings.is_shared:
        remove_expandable_segments(variables)
    return variables


def build_environment() -> dict[str, str]:
    """Return this process's variables, plus defaults that a server needs to build and load its kernels."""
    # Otherwise each server of an FP8 run first compiles each matmul for 16,384 batch sizes, one at a time.
    variables = {"SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0", **os.environ}
    if cache := variables.get("SGLANG_CACHE_DIR"):  # SGLang's JIT cache alone does not follow that variable.
        variables.setdefault("SGLANG_JIT_CACHE_DIR", f"{cache}/jit")
    # SGLang runs a bare `ninja`, which is installed beside Python, whether or not the environment is activated.
    variables["PATH"] = _appended(variables.get("PATH", os.defpath), [Path(sys.executable).parent])
    # The memory saver is preloaded before torch has loaded the CUDA runtime, and has no search path of its own.
    if runtimes := _cuda_runtime_folders():
        variables["LD_LIBRARY_PATH"] = _appended(variables.get("LD_LIBRARY_PATH", ""), runtimes)
    return variables


def _cuda_runtime_folders() -> list[Path]:
    """Return where NVIDIA's wheels, which torch depends on, have put the CUDA runtime."""
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    return [library.parent for root in roots for library in sorted(Path(root).glob("*/lib/libcudart.so.*"))]


def _appended(search_path: str, folders: list[Path]) -> str:
    entries = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join(dict.fromkeys([*entries, *map(str, folders)]))
