"""Imported once by the fork server, so that each test's ranks start with Megatron already loaded."""

import importlib

from megarl.models.platform import activate

activate(on_gpu=False)
for module in ("megarl.loop", "megarl.launch.rank", "megarl.launch.preflight", "megatron.core.models.mimo"):
    importlib.import_module(module)
importlib.import_module("tests.support.oracle")
