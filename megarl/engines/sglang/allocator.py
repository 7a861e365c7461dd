"""Removes `expandable_segments` from torch's allocator settings where the trainer and the servers share GPUs.

With expandable segments, SGLang's memory saver refuses to start, and CUDA IPC needs a system call that containers
often forbid. torch's own out-of-memory message advises the setting, so many environments have it.
"""

import re
from collections.abc import Mapping, MutableMapping

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
EXPANDABLE_SEGMENTS = "expandable_segments:True"
# The launcher sets it, so that a Ray actor knows to remove the option from its own node's variables too.
SHARED_GPUS_VARIABLE = "MEGARL_SHARED_GPUS"


def variables_with(option: str, variables: Mapping[str, str]) -> list[str]:
    """Return the names of the allocator's variables that hold `option`."""
    return [name for name in ALLOCATOR_VARIABLES if option in _options(variables.get(name, ""))]


def remove_expandable_segments(variables: MutableMapping[str, str]) -> list[str]:
    """Remove the option in place, and return the names of the variables that had it. Call before importing torch."""
    names = variables_with(EXPANDABLE_SEGMENTS, variables)
    for name in names:
        if kept := [option for option in _options(variables[name]) if option != EXPANDABLE_SEGMENTS]:
            variables[name] = ",".join(kept)
        else:
            del variables[name]  # Left empty, the first variable would hide the second.
    return names


def _options(value: str) -> list[str]:
    """Split a variable into its options as torch does: whitespace is ignored, and so is a comma in brackets."""
    return re.findall(r"(?:\[[^\]]*\]|[^,])+", "".join(value.split()))
