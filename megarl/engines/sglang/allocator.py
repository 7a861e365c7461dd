"""Settings of torch's CUDA allocator that cannot work where the trainer and the servers share GPUs.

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
    """Keep the other options, and return the names of the variables that changed. Call before torch is imported."""
    names = variables_with(EXPANDABLE_SEGMENTS, variables)
    for name in names:
        if kept := [option for option in _options(variables[name]) if option != EXPANDABLE_SEGMENTS]:
            variables[name] = ",".join(kept)
        else:
            del variables[name]  # Left empty, the first variable would hide the second.
    return names


def _options(value: str) -> list[str]:
    """torch ignores white space. A comma in brackets belongs to one option's list."""
    return re.findall(r"(?:\[[^\]]*\]|[^,])+", "".join(value.split()))
