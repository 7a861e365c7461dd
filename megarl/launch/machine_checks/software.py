"""Checks of the GPU driver, compilers and libraries. Each searches where the library that needs it would."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from megarl.engines.sglang.allocator import ALLOCATOR_VARIABLES, EXPANDABLE_SEGMENTS, variables_with
from megarl.engines.sglang.environment import build_environment
from megarl.launch.devices import (
    driver_advice,
    driver_cuda_version,
    has_gpu_driver,
    installed_version,
    torch_cuda_version,
)
from megarl.launch.machine_checks.findings import Finding, RunNeeds, fatal
from megarl.rewards.code.grading import SANDBOX_FIX, check_sandbox
from megarl.rewards.code.sandbox import SandboxUnavailable

_PINNED_CUDA = 13  # What the pinned SGLang's kernels are built for.


def driver(needs: RunNeeds) -> Finding:
    """Check that the GPU driver supports the CUDA version that torch is built for."""
    runs, built = driver_cuda_version(), torch_cuda_version()
    if not has_gpu_driver():
        return Finding("none")
    if not built:
        return Finding("installed, but this torch is built for CPUs only", "Run `make install` for a CUDA build.")
    if not runs:
        return Finding("libcuda.so.1 does not load", "Start the container with its GPUs: --gpus all, or --nv.")
    seen = f"runs CUDA {runs[0]}.{runs[1]}, and torch is built for {built[0]}.{built[1]}"
    return fatal(seen, driver_advice(built[0])) if runs[0] < built[0] else Finding(seen)


def cuda_home() -> Path:
    """Return the CUDA toolkit's folder as SGLang, FlashInfer and DeepGEMM find it. They follow no link to nvcc."""
    variables = build_environment()
    if named := variables.get("CUDA_HOME") or variables.get("CUDA_PATH"):
        return Path(named)
    nvcc = shutil.which("nvcc", path=variables["PATH"])
    return Path(nvcc).parent.parent if nvcc else Path("/usr/local/cuda")


def cuda_toolkit(needs: RunNeeds) -> Finding:
    """Check that SGLang can compile and link kernels with a toolkit of torch's major CUDA version."""
    home, major = cuda_home(), _cuda_major()
    nvcc = home / "bin/nvcc"
    fix = f"Set CUDA_HOME to the folder of a CUDA {major} toolkit, such as /usr/local/cuda-{major}.0."
    if not (version := re.search(r"release ((\d+)\.\d+)", _output(str(nvcc), "--version"))):
        return fatal(f"{nvcc} {'does not run' if nvcc.exists() else 'is missing'}, and SGLang compiles kernels", fix)
    if int(version[2]) != major:
        return fatal(f"{nvcc} is from CUDA {version[1]}, and torch is built for {major}", fix)
    # SGLang links with `-L CUDA_HOME/lib64 -lcudart`. The compiler prints a whole path for a library that it finds.
    found = (home / "lib64/libcudart.so").exists() or _output(*_cxx(), "-print-file-name=libcudart.so").startswith("/")
    if not found:
        return fatal(f"SGLang takes {home} for the toolkit, and finds no lib64/libcudart.so there to link with", fix)
    return Finding(f"{version[1]} in {home}")


def cxx_compiler(needs: RunNeeds) -> Finding:
    """Check for a compiler that supports C++20, which SGLang's kernels need."""
    compiler, fix = _cxx(), "Install g++ 10 or later, or load its module and set CXX."
    if not (path := shutil.which(compiler[0], path=build_environment()["PATH"])):
        return fatal(f"{compiler[0]} is not on PATH, and SGLang compiles kernels", fix)
    if "__cplusplus" not in _output(*compiler, "-std=c++20", "-dM", "-E", "-x", "c++", os.devnull):
        return fatal(f"{path} does not compile C++20, which SGLang's kernels are written in", fix)
    return Finding(path)


def ninja(needs: RunNeeds) -> Finding:
    """Check for ninja, with which SGLang builds kernels."""
    if path := shutil.which("ninja", path=build_environment()["PATH"]):
        return Finding(path)
    return fatal(
        "it is neither on PATH nor beside Python, and SGLang builds kernels with it", "Run `make install-sglang`."
    )


def c_compiler(needs: RunNeeds) -> Finding:
    """Check for the C compiler and Python headers with which Triton builds its launcher, in trainer and servers."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        return fatal(f"there is no {' or '.join(names)} on PATH, which Triton needs", "Install gcc, or set CC.")
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists() and not _output(path, "-dM", "-E", "-include", "Python.h", "-x", "c", os.devnull):
        return fatal(f"{header} is missing, which Triton needs", "Install Python's headers: python3-dev.")
    return Finding(path)


def cuda_runtime(needs: RunNeeds) -> Finding:
    """Check that the dynamic loader finds the CUDA runtime by name, as SGLang's preloaded memory saver needs."""
    name = f"libcudart.so.{_cuda_major()}"
    if _output(sys.executable, "-I", "-S", "-c", f"import ctypes; print(ctypes.CDLL({name!r}))"):
        return Finding(f"{name} loads")
    return fatal(f"{name} does not load, and SGLang's memory saver needs it", "Put its folder on LD_LIBRARY_PATH.")


def allocator(needs: RunNeeds) -> Finding:
    """Check that torch's CUDA allocator settings allow CUDA IPC between a trainer and a colocated server."""
    if names := variables_with("backend:cudaMallocAsync", os.environ):
        return fatal(
            f"{names[0]} has backend:cudaMallocAsync, which cannot hand weights to a server on the same GPU",
            "Remove it, or set cluster.colocate=false.",
        )
    if names := variables_with(EXPANDABLE_SEGMENTS, os.environ):
        return Finding(
            f"{' and '.join(names)} {'has' if len(names) == 1 else 'have'} {EXPANDABLE_SEGMENTS}, which cannot work "
            "where the trainer and the servers share GPUs",
            "megarl leaves it out of such a run, and keeps the other options.",
        )
    return Finding(
        " ".join(f"{n}={os.environ[n]}" for n in ALLOCATOR_VARIABLES if n in os.environ) or "torch's defaults"
    )


def te_extension(needs: RunNeeds) -> Finding:
    """Check that Transformer Engine, if it is installed, has its torch extension."""
    if needs.machine.has_te:
        return Finding("built")
    if importlib.util.find_spec("transformer_engine") is None and not installed_version("transformer-engine"):
        return Finding("not needed without Transformer Engine")
    return fatal(
        "Transformer Engine is installed without its torch extension, so Megatron fails as it imports it",
        "Run `make install-te`, or uninstall transformer-engine.",
    )


def code_sandbox(needs: RunNeeds) -> Finding:
    """Check that a program runs in bubblewrap, within its limits."""
    try:
        check_sandbox()
    except SandboxUnavailable as error:
        return fatal(f"reward.name=code has no sandbox here: {error}", SANDBOX_FIX)
    return Finding("bubblewrap works")


def _cuda_major() -> int:
    return (torch_cuda_version() or (_PINNED_CUDA,))[0]


def _cxx() -> list[str]:
    """Return the C++ compiler's command. CXX may be several words, such as `ccache g++`."""
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def _output(*command: str) -> str:
    """Return what a program prints in a server's environment, or an empty string if it fails."""
    try:
        result = subprocess.run(command, env=build_environment(), capture_output=True, stdin=subprocess.DEVNULL)
    except OSError:
        return ""
    return "" if result.returncode else result.stdout.decode(errors="replace")
