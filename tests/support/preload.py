"""Imported once by the fork server, so that each test's ranks start with Megatron already loaded."""

import importlib
import os

from megarl.platform.device import activate

if os.environ.get("MEGARL_TEST_TE"):
    importlib.import_module("tests.support.te_on_cpu")
activate(on_gpu=False)
for module in ("megarl.loop", "megarl.launch.rank", "megarl.launch.preflight", "megatron.core.models.mimo"):
    importlib.import_module(module)
importlib.import_module("tests.support.oracle")
