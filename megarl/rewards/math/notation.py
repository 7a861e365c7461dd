r"""Normalises the many ways to type an answer to one canonical LaTeX.

Afterwards a degree sign is °, a percent sign is %, and each word that was set as text is a `\text{word}` of its own.
"""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

Rule = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]

_SYMBOLS = str.maketrans({
    "\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": r"\times ", "\N{FRACTION SLASH}": "/",
    "\N{MASCULINE ORDINAL INDICATOR}": "°", "\N{UNION}": r"\cup ", "\N{DOUBLE-STRUCK CAPITAL R}": r"\mathbb{R}",
    "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "∓": r"\mp ", "≤": r"\le ", "≥": r"\ge ",
    "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in ", "∩": r"\cap ", "∞": r"\infty ", "π": r"\pi ",
    "∅": r"\emptyset ", "√": "sqrt", "⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ",
    "、": ",", "。": ".", "\N{ZERO WIDTH SPACE}": "",
})  # fmt: skip
_SYNONYMS = {
    "dfrac": r"\frac", "tfrac": r"\frac", "cfrac": r"\frac", "dbinom": r"\binom", "tbinom": r"\binom",
    "leq": r"\le", "leqslant": r"\le", "geq": r"\ge", "geqslant": r"\ge", "neq": r"\ne", "lt": "<", "gt": ">",
    "lbrace": r"\{", "rbrace": r"\}", "lbrack": "[", "rbrack": "]", "langle": "(", "rangle": ")",
    "lvert": "|", "rvert": "|", "vert": "|", "mid": "|", "varnothing": r"\emptyset", "backslash": r"\setminus",
    "ldots": "...", "cdots": "...", "dots": "...", "ast": r"\cdot", "degree": "°", "textdegree": "°",
    "euro": "€", "pounds": "£", "textdollar": r"\$", "quad": " ", "qquad": " ", "displaystyle": " ", "textstyle": " ",
    "textbf": r"\text", "textit": r"\text", "textrm": r"\text", "textsf": r"\text", "textnormal": r"\text",
    "operatorname": r"\text", "lg": r"\log", "bmod": r"\mod", "AA": "Å", "mathrm": r"\text", "mbox": r"\text",
    "fbox": r"\boxed",
}  # fmt: skip
_FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|csc|log|ln|exp|sqrt"
_TWO_ARGUMENTS = (r"\frac", r"\binom")

_COMMAND = re.compile(r"\\\\|\\([A-Za-z]+)")
_TAKES_ARGUMENTS = re.compile(r"\\(?:frac|binom|sqrt|vec|hat|bar|overline|pmod)(?![A-Za-z])(?:\s*\[[^]]*\])?|[_^]")
_ONE_TOKEN = re.compile(r"\\[A-Za-z]+|[^\s{}]")
_WHOLE_NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?")
_BRACKET = re.compile(r"\\[\\{}]|[(){}]")
_STYLE = re.compile(r"\\(?P<style>text|mathbf|mathit|boldsymbol|bm|boxed|underline)\s*\{")
_TEXT_TOKEN = re.compile(r"\\[A-Za-z]+(?:\{[A-Za-z]+\})?|(?P<word>[^\W\d_]+)")
TEXT = re.compile(r"\\text\{([^{}]*)\}")


def _rules(*rules: tuple[str, str | Callable[[re.Match[str]], str]]) -> list[Rule]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


def _nfkc(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0])


def _as_fraction(value: Fraction) -> str:
    return f"\\frac{{{Decimal(value.numerator)}}}{{{Decimal(value.denominator)}}}"


def _mixed_number(match: re.Match[str]) -> str:
    whole, top, bottom = (Fraction(Decimal(part)) for part in match.groups())
    return _as_fraction(whole + top / bottom)


def _repeating_decimal(match: re.Match[str]) -> str:
    whole, fixed, repeating = match.groups()
    period = Fraction(Decimal(repeating)) / ((10 ** len(repeating) - 1) * 10 ** len(fixed))
    return _as_fraction(Fraction(Decimal(f"{whole or 0}.{fixed}")) + period)


# These come before Unicode normalisation, which would turn x² into x2 and 1½ into 11/2.
_UNICODE_RULES = _rules(
    ("[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+", lambda match: f"^{{{_nfkc(match)}}}"),
    ("[₀-₉]+", lambda match: f"_{{{_nfkc(match)}}}"),
    ("[¼-¾⅐-⅞]", lambda match: "\\frac{{{}}}{{{}}}".format(*_nfkc(match).split("\N{FRACTION SLASH}"))),
)
_LAYOUT_RULES = _rules(
    (r"(?<=\d)(?:,\s*\\!|\s*\{,\}|\\,)\s*(?=\d{3}(?!\d))", ""),  # LaTeX's separators of thousands
    (r"(?<=\d)\{,\}(?=\d)", "."),  # and its decimal comma.
    (r"(\\\\)|\\[,;:!\s]|~", lambda match: match[1] or " "),
    (r"(?<!\\)(?:\$|\\[()\[\]])", " "),  # The delimiters of formulas.
    (r"\\(?:left|right|[Bb]igg?[lr]?)(?![A-Za-z])\.?", ""),
    (r"\{\s*\\(?:rm|bf|it)(?![A-Za-z])", r"\\text{"),
    (r"\\(mathbf|mathbb|boldsymbol) ([A-Za-z])", r"\\\1{\2}"),
    (r"(?i)(?<![A-Za-z])([ap])\.\s?m\b\.?", r" \1m"),
    (r"\s+", " "),
)
_SYMBOL_RULES = _rules(
    (r"(?:\{\})?\^ ?(?:\\circ\b|\{ ?(?:\\circ|°) ?\}|°)", "°"),
    (r"\\%", "%"),
    (r"\{([^{}]+)\\over(?![A-Za-z])([^{}]+)\}", r"{\\frac{\1}{\2}}"),
    (r"\\text\{(" + _FUNCTIONS + r"|pi)\}", r"\1 "),
    (r"\\text\{(gcd|lcm|max|min|det|sec)\} ?(?=\()|(?<![\\A-Za-z])(gcd|lcm|max|min|sec)(?=\()", r"\\\1\2"),
    (r"(?<![\\A-Za-z])(" + _FUNCTIONS + r"|pi)(?![A-Za-z])", r"\\\1 "),
    (r"\\text\{(?i:infinity)\}|(?<![\\A-Za-z])(?i:infinity|inf)(?![A-Za-z])", r"\\infty "),
    (r"\\sqrt (\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
    (r"(?<=\d) ?(?:x|\\text\{x\}) ?(?=10 ?\^)", r"\\times "),
    (r"\*\*", "^"),
    (r"\*", r"\\cdot "),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r" != ", r"\\ne "),
    (r"\\log_(\d)(?=\d+$)", r"\\log_{\1}"),
    (r"\^ ?\{ ?\\prime ?\}|\^ ?\\prime", "'"),
    (r"\s+", " "),
)
_NUMBER_RULES = _rules(
    (r"(?<![\d.])([1-9]\d{0,2}(?: \d{3})+)(?![\d/])", lambda match: match[1].replace(" ", "")),
    (r"(?<![\d.])(\d*)\.(\d*) ?\\(?:overline|bar) ?\{(\d+)\}", _repeating_decimal),
    (r"(?<![\d.])(\d+) ?\\frac\{(\d+)\}\{([1-9]\d*)\}(?! ?\^)", _mixed_number),
    (r"(?<![\d./])(\d+) (\d+)/([1-9]\d*)(?![\d.])", _mixed_number),
    (r"(\d\.\d+) ?\.\.\.$", r"\1"),
    (r"(?<=\d)\.(?![\d.])", ""),
    (r"(?<![\d.}])\.(?=\d)", "0."),
)
# A number such as 3e8 is rewritten first, since its `e` would be taken for a word or for Euler's constant.
_E_NOTATION = re.compile(r"(?<![\w.^])(?P<digits>\d+(?:\.\d*)?|\.\d+)(?:[eE]|\\text\{[eE]\})(?P<power>[-+]?\d+)(?!\d)")
_MULTIPLE_OF_E = re.compile(r"(?<![\w.])(?P<multiple>(?!1e)\d+e)(?=[-+]\d(?!\d))")  # 2e-1, but not 2.5e-1 or 2e-01.
_LETTER_E = re.compile(r"(?<![A-Za-z])e(?![A-Za-z]|[-+]?\d)|(?<![\w.])e(?![A-Za-z])")
_NEXT_ASSIGNMENT = re.compile(r"(?<=\d)\s*(?:\\q?quad|\\\\)\s*(?=[A-Za-z](?:_\w)?\s*=)")


def normalize(answer: str) -> str:
    """Return the answer as canonical LaTeX with the same meaning."""
    text = answer
    if not text.isascii():
        text = _apply(_UNICODE_RULES, text).translate(_SYMBOLS)
        text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    text = re.sub(r"\A\s*\*\*(.+)\*\*\s*\Z", r"\1", text)  # Markdown's bold type.
    text = _NEXT_ASSIGNMENT.sub(", ", text)
    text = _COMMAND.sub(lambda match: _SYNONYMS.get(match[1], match[0]), text)
    if has_letter_e(text) or r"\frac" in text:
        text = keep_letter_e(text)
    text = _E_NOTATION.sub(_power_of_ten, _apply(_LAYOUT_RULES, text))
    text = _apply(_SYMBOL_RULES, _unwrap_styles(text))
    text = _apply(_NUMBER_RULES, _brace_arguments(text).strip())
    return re.sub(r"(?<!\.)\.$", "", text).strip(" ,;")


def compact_text(latex: str) -> str:
    """Return normalised LaTeX without its `\\text` wrappers, and without spaces except between digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(TEXT.sub(r"\1", latex).split()))


def has_letter_e(latex: str) -> bool:
    """Return whether the text holds an `e` that can only be Euler's constant or a variable."""
    return _LETTER_E.search(TEXT.sub("", latex)) is not None


def keep_letter_e(text: str) -> str:
    """Write `2e-1` as `2e -1`, so that it is not read as e-notation."""
    return _MULTIPLE_OF_E.sub(r"\g<multiple> ", text)


def _apply(rules: list[Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _power_of_ten(match: re.Match[str]) -> str:
    number = f"{match['digits']}\\times 10^{{{match['power']}}}"
    is_operand = match.string[: match.start()].rstrip().endswith(("/", "\\div"))
    return f"({number})" if is_operand else number


def _closing_bracket(text: str, start: int) -> int | None:
    """Return the position of the brace or parenthesis that closes the one at `start`."""
    steps = {"{": 1, "}": -1} if text[start] == "{" else {"(": 1, ")": -1}
    depth = 0
    for match in _BRACKET.finditer(text, start):
        depth += steps.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None


def _unwrap_styles(text: str) -> str:
    r"""Remove fonts and boxes. Words stay marked, so `\text{ or 8}` becomes ` \text{or} 8`."""
    for match in reversed(list(_STYLE.finditer(text))):
        end = _closing_bracket(text, match.end() - 1)
        if end is None:
            continue
        inside = text[match.end() : end]
        if match["style"] == "text":
            inside = _TEXT_TOKEN.sub(lambda token: f"\\text{{{token[0]}}}" if token["word"] else token[0], inside)
        before = text[: match.start()]
        gap = " " if before[-1:].isalpha() else ""  # `\pi\mathbf{r}` must not become `\pir`.
        text = f"{before}{gap}{inside}{text[end + 1 :]}"
    return text


def _brace_arguments(text: str) -> str:
    r"""Put every argument in braces: `\frac12`, `\sqrt(2)` and `10^-5` become `\frac{1}{2}`, `\sqrt{2}`, `10^{-5}`."""
    for match in reversed(list(_TAKES_ARGUMENTS.finditer(text))):
        command = match[0].partition("[")[0].strip()
        done, rest = text[: match.end()], text[match.end() :]
        for _ in range(2 if command in _TWO_ARGUMENTS else 1):
            argument, rest = _take_argument(rest.lstrip(), command)
            done += f"{{{argument.strip()}}}"
        text = done + rest
    return text


def _take_argument(text: str, command: str) -> tuple[str, str]:
    """Return the argument with which the text begins, and what follows it."""
    if text.startswith(("{", "(")) and (end := _closing_bracket(text, 0)) is not None:
        return text[1:end], text[end + 1 :]
    if text.startswith((r"\frac{", r"\sqrt{", r"\text{")):
        end = 4
        for _ in range(2 if text.startswith(r"\frac") else 1):
            end = _closing_bracket(text, end + 1) or len(text) if end + 1 < len(text) else end
        return text[: end + 1], text[end + 1 :]
    # In TeX, 10^23 has the exponent 2, but nobody who types it means that.
    token = (_WHOLE_NUMBER.match(text) if command in "^_" else None) or _ONE_TOKEN.match(text)
    return (token[0], text[token.end() :]) if token else ("", text)
