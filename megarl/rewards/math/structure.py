"""Parses an answer into its lists, tuples, intervals and relations, down to single values.

It works on the text and not through SymPy, so that the rules for numbers, units and percentages apply to every part.
"""

import functools
import itertools
import re
from dataclasses import dataclass

from megarl.rewards.math.notation import TEXT, compact_text, normalize
from megarl.rewards.math.numbers import read_number
from megarl.rewards.math.units import Unit, mark_words, split_unit


@dataclass(frozen=True)
class Value:
    """One number, formula or phrase."""

    latex: str
    magnitude: str  # The LaTeX without its unit.
    unit: Unit


@dataclass(frozen=True)
class Compound:
    """A list, set, union, tuple or interval of answers."""

    latex: str
    brackets: str  # Such as "(]" for an interval or a tuple. Empty for a list, set or union, whose order is free.
    items: tuple["Answer", ...]


@dataclass(frozen=True)
class Relation:
    """An equation or an inequality, or a chain of them."""

    latex: str
    sides: tuple[str, ...]
    operators: tuple[str, ...]
    name: str | None  # The x of `x = 5` or of `x > 5`.
    value: "Answer | None"  # The last side of an equation, or the interval that an inequality gives its name.


@dataclass(frozen=True)
class Option:
    """The letter of a multiple-choice option, perhaps with the option's value: `(D)` or `(D) 12`."""

    latex: str
    letter: str
    value: "Answer | None"


Answer = Value | Compound | Relation | Option

_OPENING = r"\\\{|\\begin\b|[(\[{]"
_CLOSING = r"\\\}|\\end\b|[)\]}]"
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_DECIMAL_COMMA = re.compile(r"-?0,\d{3,}")
_COMMAS = r",|\\text\{and\}"
_AND_IN_UNIT = re.compile(r"\d(?: ?\\text\{\w+\})+ \\text\{and\}(?: \\text\{\w\w+\})+$")  # 5 boys and girls
_OPERATORS = r"[=<>]|\\(?:le|ge|ne|in|approx)(?![A-Za-z])"
_REVERSED = {">": "<", r"\ge": r"\le"}
_VARIABLE = re.compile(r"(?!\\pi|\\infty|e$)(?:[A-Za-z]|\\[A-Za-z]+)(?:_\{[^{}]*\})?")
_SUBSCRIPT_OR_ARGUMENT = re.compile(r"_\{[^{}]*\}|(?<=[A-Za-z'}])\([^()]*\)")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z] ?(?:\\in ?\\mathbb\{R\} ?)?[|:](?P<condition>.*)\\\}")
_OPTION = re.compile(r"\( ?(?P<letter>[A-E]) ?\)(?::? (?P<value>[^+*/^(].*|\(.*,.*))?|(?P<alone>[A-E])[).]?")
_OTHER_OPTION = re.compile(r"(?<!\w)\( ?[A-E] ?\)|^[A-E]$|\b(?:wrong|incorrect)\b")
_PLUS_MINUS = re.compile(r"\\(?:pm|mp)(?![A-Za-z])")
_MAX_SIGNS = 3  # Each \pm doubles the number of values.


@functools.lru_cache(maxsize=4096)
def read_answer(text: str) -> Answer:
    """Parse an answer, as a model or a data set wrote it, into its parts."""
    latex = mark_words(normalize(text))
    return _read(latex.replace(",", ".") if _DECIMAL_COMMA.fullmatch(latex) else latex)


def has_fixed_order(group: Compound) -> bool:
    """Return whether the group is a list such as `x = 1, y = 2`, whose values belong to different names."""
    names = {item.name for item in group.items if isinstance(item, Relation) and item.operators == ("=",)}
    return len(names - {None}) == len(group.items) > 1


def _read(latex: str) -> Answer:
    """Parse normalised LaTeX recursively, splitting at the loosest-binding separator first."""
    latex = latex.strip()
    if len(parts := _items(latex, ";")) > 1:
        return Compound(latex, "", tuple(map(_read, parts)))
    for separator in (r"\\text\{or\}", "," if _AND_IN_UNIT.search(latex) else _COMMAS):
        if len(parts := _items(latex, separator)) > 1:
            return _as_list(latex, parts)
    if match := _SET_BUILDER.fullmatch(latex):
        return _read(match["condition"])
    inside = _inside_brackets(latex)
    if inside and latex.startswith(r"\{"):
        return _as_list(latex, _bracket_items(inside))
    sides, operators = _split(latex, _OPERATORS)
    if 0 < len(_PLUS_MINUS.findall(latex)) <= _MAX_SIGNS and r"\{" not in latex:
        return _as_list(latex, _with_each_sign(latex))
    if operators:
        return _as_relation(latex, sides, operators)
    if len(parts := _items(latex, r"\\cup(?![A-Za-z])")) > 1:
        return Compound(latex, "", tuple(map(_read, parts)))
    if inside and len(parts := _bracket_items(inside)) > 1:
        if latex.startswith("{"):
            return _as_list(latex, parts)
        return Compound(latex, latex[0] + latex[-1] if len(parts) == 2 else "()", tuple(map(_read, parts)))
    match = _OPTION.fullmatch(re.sub(r"^(\(?) ?\\text\{([A-E])\}", r"\1\2", latex))
    if match and not _OTHER_OPTION.search(TEXT.sub(r"\1", match["value"] or "").strip()):
        return Option(latex, match["letter"] or match["alone"], _read(match["value"]) if match["value"] else None)
    if not re.search(r"[A-Za-z}] ?\(", latex):  # The comma of \gcd(12,345) separates arguments.
        latex = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), latex)
    return Value(latex, *split_unit(latex))


def _as_list(latex: str, parts: list[str]) -> Compound:
    items: list[Answer] = []
    for item in map(_read, parts):
        is_sublist = isinstance(item, Compound) and not item.brackets and not item.latex.startswith(r"\{")
        items += item.items if isinstance(item, Compound) and is_sublist and not has_fixed_order(item) else [item]
    return Compound(latex, "", tuple(items))


def _with_each_sign(latex: str) -> list[str]:
    r"""Return the answers that ± stands for. Several ± vary freely, unless a \mp ties them together."""
    if r"\mp" in latex:
        return [latex.replace(r"\pm", plus).replace(r"\mp", minus) for plus, minus in ("+-", "-+")]
    first, *others = _PLUS_MINUS.split(latex)
    signed = [(f"+{piece}", f"-{piece}") for piece in others]
    return [first + "".join(pieces) for pieces in itertools.product(*signed)]


def _as_relation(latex: str, sides: list[str], operators: list[str]) -> Answer:
    if r"\approx" in operators:
        end = operators.index(r"\approx")
        # If an exact value comes before the approximation, the approximation adds nothing.
        if end > 0 or (sides[0] and not _is_name(sides[0])):
            return _read("=".join(sides[: end + 1]))
        return _read("=".join(sides[:2]))
    if not sides[0] and operators == ["="]:
        return _read(sides[1])
    if set(operators) == {"="} and _has_unequal_numbers(sides):
        return Relation(latex, tuple(sides), tuple(operators), None, None)  # `6 = 5` gives neither number.
    if set(operators) <= {"=", r"\in"}:
        name = compact_text(sides[0]) if _is_name(sides[0]) else None
        return Relation(latex, (sides[0], sides[-1]), (operators[-1],), name, _read(sides[-1]))
    if set(operators) <= set(_REVERSED):
        sides, operators = sides[::-1], [_REVERSED[operator] for operator in reversed(operators)]
    return Relation(latex, tuple(sides), tuple(operators), *_as_interval(sides, operators))


def _has_unequal_numbers(sides: list[str]) -> bool:
    """Return whether two sides are numbers that differ by more than the rounding of a decimal."""
    numbers = [number for side in sides if (number := read_number(compact_text(side)))]
    return any(
        first.value != second.value and abs(first.value - second.value) >= (second.last_place or 0)
        for first, second in itertools.pairwise(numbers)
    )


def _as_interval(sides: list[str], operators: list[str]) -> tuple[str | None, Answer | None]:
    """Return the variable that a chain of < or ≤ bounds, and its interval, or two Nones."""
    if len(sides) == 2 and sides[0].startswith("|") and sides[0].endswith("|"):
        sides, operators = [f"-({sides[1]})", sides[0][1:-1].strip(), sides[1]], operators * 2
    elif len(sides) == 2 and _VARIABLE.fullmatch(sides[0]):
        sides, operators = [r"-\infty", *sides], ["<", *operators]
    elif len(sides) == 2:
        sides, operators = [*sides, r"\infty"], [*operators, "<"]
    if len(sides) != 3 or not _VARIABLE.fullmatch(sides[1]) or not set(operators) <= {"<", r"\le"}:
        return None, None
    opening, closing = "(" if operators[0] == "<" else "[", ")" if operators[1] == "<" else "]"
    interval = Compound(
        f"{opening}{sides[0]}, {sides[2]}{closing}", opening + closing, (_read(sides[0]), _read(sides[2]))
    )
    return compact_text(sides[1]), interval


def _is_name(side: str) -> bool:
    """Return whether the side names a quantity, as `x_1`, `f(2)` and `AB` do, and `4x - 5y` does not."""
    return bool(side) and not re.search(r"\d|\\pi", TEXT.sub("", _SUBSCRIPT_OR_ARGUMENT.sub("", side)))


def _inside_brackets(latex: str) -> str | None:
    """Return the content of a pair of brackets around the whole text, or None if there is no such pair."""
    match = re.fullmatch(r"(?:\\\{|[(\[{])(.*?)(?:\\\}|[)\]}])", latex)
    if not match:
        return None
    steps = (1 if token[1] else -1 for token in re.finditer(f"({_OPENING})|{_CLOSING}", match[1]))
    return match[1] if min(itertools.accumulate(steps), default=0) >= 0 else None


def _bracket_items(inside: str) -> list[str]:
    """Split at all commas, as in (2,251,252), unless some clearly separate thousands, as in (1,500, 2,500)."""
    items = [item.strip(" -") for item in inside.split(", ")]
    has_thousands = len(items) > 1 and (",000" in inside or all(map(_THOUSANDS.fullmatch, items)))
    return _items(inside if has_thousands else inside.replace(",", ", "), _COMMAS if "," in inside else f"{_COMMAS}|;")


def _items(latex: str, separator: str) -> list[str]:
    return [item for part in _split(latex, separator)[0] if (item := part.strip(" ,"))]


def _split(latex: str, separator: str) -> tuple[list[str], list[str]]:
    """Return the parts between the separators that stand outside all brackets, and those separators."""
    tokens = f"{_THOUSANDS.pattern}|(?P<separator>{separator})|(?P<opening>{_OPENING})|(?P<closing>{_CLOSING})"
    parts, separators, depth, start = [], [], 0, 0
    for token in re.finditer(tokens, latex):
        depth += bool(token["opening"]) - bool(token["closing"])
        if token["separator"] and depth == 0:
            parts.append(latex[start : token.start()].strip())
            separators.append(token[0])
            start = token.end()
    return [*parts, latex[start:].strip()], separators
