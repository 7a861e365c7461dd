"""Starting a process quickly must not change what its libraries find."""

import subprocess
import sys

PROBE = """
import gc, importlib.metadata
{}
from transformers.utils import import_utils
names = "torch", "tokenizers", "PIL", "yaml", "jinja2", "scipy", "triton", "peft", "google.protobuf", "not_there"
print([import_utils._is_package_available(name, return_version=True) for name in names])
print(gc.isenabled(), importlib.metadata._top_level_inferred.__module__)
"""


def test_transformers_finds_the_same_packages_and_the_process_is_left_as_it_was():
    quick = "from megarl.platform.imports import import_transformers; import_transformers()"
    found, expected = (subprocess.check_output([sys.executable, "-c", PROBE.format(line)]) for line in (quick, ""))
    assert found == expected and b"True importlib.metadata" in found
