"""Finds the last `\\boxed{}` in a text."""

import re

_OPENING = "\\boxed{"
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)


def last_boxed(text: str) -> str | None:
    """Return the contents of the last box, or None if there is none or it is never closed."""
    _, opening, rest = text.rpartition(_OPENING)
    if not opening:
        return None
    depth = 1
    for match in _BRACE_OR_ESCAPE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return rest[: match.start()]
    return None
