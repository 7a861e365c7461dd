"""Parses the lists and mappings that pandas writes into a table's cells, in Python's or NumPy's notation."""

import ast
import re
import warnings
from typing import Any

_SINGLE_QUOTED = r"'(?:[^'\\\n]|\\.)*'"
_DOUBLE_QUOTED = r'"(?=[^"]*\')(?:[^"\\\n]|\\.)*"'  # Python uses these only around an apostrophe. Others are JSON's.
_TOKEN = re.compile(
    rf"""
      (?P<space>   \s+ | (?:np\.\w+|array)(?=\() | ,\s+dtype=(?:\w+|'[^']*') )
    | (?P<scalar>  {_SINGLE_QUOTED} | {_DOUBLE_QUOTED} | -?\d[\d.]*(?:e[+-]\d+)? | True | False | None )
    | (?P<opening> [\[{{(] )
    | (?P<closing> [\]}})] )
    | (?P<between> [,:](?!\d) )  # Python puts a space before a number, so [1,000] was typed.
    | (?P<other>   . )
    """,
    re.VERBOSE,
)


def restore_cell(cell: str) -> Any:
    """Return the list or mapping that pandas writes as this cell, or else the cell itself."""
    if not cell.startswith(("[", "{'")) or not cell.endswith(("]", "}")):
        return cell
    # NumPy leaves out the commas, and without them Python would join ['a' 'b'] into ['ab'].
    tokens: list[str] = []
    follows_value = False
    for token in _TOKEN.finditer(cell):
        if token.lastgroup == "other":
            return cell
        if token.lastgroup != "space":
            needs_comma = follows_value and token.lastgroup in ("scalar", "opening")
            if needs_comma and not cell[token.start() - 1].isspace():  # Such as the range [1-3].
                return cell
            tokens.append(f",{token[0]}" if needs_comma else token[0])
            follows_value = token.lastgroup in ("scalar", "closing")
    try:
        with warnings.catch_warnings(action="error"):  # An unknown escape, as in '\pi', was typed by a person.
            value = ast.literal_eval("".join(tokens))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return cell
    return value if isinstance(value, list | dict) else cell
