"""Setting a process up for its device, a CPU or a GPU. Call `activate` before anything imports Megatron."""

import ctypes
import sys
from typing import Any

import torch

from megarl.platform.megatron_patches import hide_unused_packages, run_megatron_on_cpu
from megarl.platform.torch_patches import suits_onednn, use_onednn_matmul

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # Options of glibc's mallopt.


def activate(on_gpu: bool, local_rank: int = 0) -> torch.device:
    """Apply the patches that Megatron needs on this kind of device, and return the rank's device."""
    if on_gpu:
        hide_unused_packages()
        return torch.device("cuda", local_rank)
    run_megatron_on_cpu()
    return torch.device("cpu")


def to_device(array: Any, device: torch.device) -> torch.Tensor:
    """Return a NumPy array as a tensor on `device`, without waiting for the GPU.

    The array is first pinned, because a copy from pageable memory would wait for all of the GPU's queued work.
    """
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def tune_cpu(threads: int) -> None:
    """Set this process's number of threads, and tune its matmuls and its memory allocator for speed."""
    torch.set_num_threads(threads)
    if suits_onednn(torch.float32):
        use_onednn_matmul()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # glibc would return each freed activation to the OS, and take page faults to allocate the next.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
