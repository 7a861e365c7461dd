"""Importing large libraries quickly. Imports no torch."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pause the garbage collector within the block, and count what exists at its end as old.

    torch, Megatron and transformers make a million objects that never die, which it would visit again and again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # The objects return to the oldest generation, without a collection.
        if was_enabled:
            gc.enable()


def import_transformers() -> Any:
    """Import transformers and return it.

    It lists every package's top-level modules, for which Python 3.12 calls `stat` on each installed file. That is a
    hundred thousand calls, often to a network file system. The patch leaves the names that packages declare, which is
    all that Python 3.11 gives, and transformers tries a module's own name for the others.
    """
    if "transformers" not in sys.modules:
        with importing_libraries(), mock.patch("importlib.metadata._top_level_inferred", lambda _: (), create=True):
            import transformers  # noqa: F401
    return sys.modules["transformers"]
