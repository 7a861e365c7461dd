"""How a section declares a setting."""

import copy
from dataclasses import field
from typing import Any, Literal

Auto = Literal["auto"]


def setting(default: Any, doc: str, **bounds: float) -> Any:
    """Return a dataclass field with a help text. A number's bounds are `at_least`, `above`, `at_most` and `below`."""
    return field(default_factory=lambda: copy.deepcopy(default), metadata={"doc": doc, "bounds": bounds})
