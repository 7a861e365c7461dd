"""Writes the values that pass between a program and its tests as JSON.

Only plain data is copied, and it is rebuilt from the standard types. So a program cannot hand the tests an object that
claims to equal everything. Any other object stays where it is, and a number stands for it.
"""

import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}  # Subclasses come first.
# Each type is rebuilt by calling it, or its `fromisoformat`, with these arguments.
_SCALARS: dict[str, tuple[Any, Callable[[Any], list[Any]]]] = {
    "bytes": (bytes, lambda value: [list(value)]),
    "bytearray": (bytearray, lambda value: [list(value)]),
    "complex": (complex, lambda value: [value.real, value.imag]),
    "range": (range, lambda value: [value.start, value.stop, value.step]),
    "Decimal": (Decimal, lambda value: [str(value)]),
    "Fraction": (Fraction, lambda value: [value.numerator, value.denominator]),
    "datetime": (datetime, lambda value: [value.isoformat()]),  # It is a subclass of date.
    "date": (date, lambda value: [value.isoformat()]),
    "time": (time, lambda value: [value.isoformat()]),
    "timedelta": (timedelta, lambda value: [value.days, value.seconds, value.microseconds]),
}


def encode(value: Any, number_of: Callable[[Any], int]) -> Any:
    """Return the value in JSON's types. `number_of` gives the number of an object that is not plain data."""
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        if isinstance(value, numpy.ndarray):
            return ["ndarray", [encode(value.tolist(), number_of), value.dtype.str, value.shape]]
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return [name, [encode(item, number_of) for item in value]]
    for name, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            return [name, [[encode(key, number_of), encode(item, number_of)] for key, item in value.items()]]
    for name, (kind, arguments) in _SCALARS.items():
        if isinstance(value, kind):
            return [name, arguments(value)]
    return ["object", number_of(value)]


def decode(data: Any, object_of: Callable[[int], Any]) -> Any:
    """Return the value that `encode` wrote. `object_of` gives the object that a number stands for."""
    if not isinstance(data, list):
        return data
    name, content = data
    if name in _SEQUENCES:
        return _SEQUENCES[name]([decode(item, object_of) for item in content])
    if name in _MAPPINGS:
        return _MAPPINGS[name]({decode(key, object_of): decode(item, object_of) for key, item in content})
    if name in _SCALARS:
        kind = _SCALARS[name][0]
        return getattr(kind, "fromisoformat", kind)(*content)
    if name == "ndarray":
        import numpy

        items, dtype, shape = content
        return numpy.array(decode(items, object_of), dtype).reshape(shape)
    return object_of(int(content))
