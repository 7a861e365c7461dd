"""Parses formulas with math-verify's LaTeX parser, and compares them with SymPy. Decimals are kept exact."""

import functools
import itertools
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from sympy.core.function import AppliedUndef

from megarl.rewards.math.notation import TEXT, compact_text
from megarl.rewards.math.numbers import exact

Formula = Any  # A SymPy expression, matrix or set.

_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")
_SUBSCRIPT = re.compile(r"(?P<owner>\\[A-Za-z]+|.)_\{(?P<index>(?:[^{}]|\{[^{}]*\})*)\}")
_HAS_LIMITS = (r"\log", r"\sum", r"\prod", r"\int", r"\lim")
# The parser takes I for the imaginary unit and gamma for a function or a constant, and does not know the others.
_MISREAD_VARIABLE = re.compile(r"(?:(?<!\\)I|\\(?:gamma|Gamma(?! ?\()|aleph|hbar|ell)(?![A-Za-z]))(?:_\{\d+\})?")
_PROSE = re.compile(r"\\text\{[^{}]{4,}\}(?! ?\()")
_PARSER_RULES = [
    (re.compile(r"(\d+(?:\.\d+)?) ?%"), r"\\frac{\1}{100}"),
    (re.compile(r"\(d ?(\w)\) ?/ ?\(d ?(\w)\)"), r"\\frac{d\1}{d\2}"),
    (re.compile(r"\bd([A-Za-z]) ?/ ?d([A-Za-z])\b"), r"\\frac{d\1}{d\2}"),
    (re.compile("°"), r"^{\\circ}"),
    (re.compile(r"\\\$"), ""),
    (re.compile(r"(?<=\d)(?=[eE])"), " "),  # No e-notation is left, so this e is a letter.
]
_CALCULUS = re.compile(r"\\int|\\frac\{ ?d(?![-+}]).*\}\{ ?d ?[A-Za-z\\]|\\frac\{d\}\{ ?d")
_LETTER_D = re.compile(r"\\\\|\\[A-Za-z]+|(?P<d>d)(?= ?\\?[A-Za-z])")
# Where these occur, two formulas can agree at many points and still differ.
_STEPWISE = (sympy.floor, sympy.ceiling, sympy.Abs, sympy.Min, sympy.Max, sympy.Mod)
_SIGNS_OF_POINTS = ((1,), (1,), (-1,), (-1, 1), (1, -1))
_DIGITS = 40  # The precision of numerical evaluation.
_MAX_CHARACTERS = 1000  # The parser takes seconds on a longer formula, which only a degenerate response has.


class _Converter(_Latex2Sympy):
    """The converter of latex2sympy2-extended, with fixes for the cases in which it changes an answer's value."""

    def parse_number(self, text: str) -> Formula:
        """Keep a decimal exact. As a float it would be compared to six places, however small it is."""
        return sympy.Rational(exact(text))

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Formula:
        """Multiply neighbours. The library takes 2(3) for a mixed number, and adds."""
        factors = [self.convert_postfix(postfix) for postfix in arr[i:]]
        if not all(isinstance(factor, sympy.Expr) for factor in factors):
            return super().convert_postfix_list(arr, i)  # Matrices and derivatives.
        return functools.reduce(self.mul_flat, factors)

    def convert_func(self, func: Any) -> Formula:
        r"""Read n(n-1) and \pi(2) as products. The library takes any letter before a bracket for a function."""
        name = func.atom_expr_no_supexpr()
        if name is None:
            return super().convert_func(func)
        arguments = [self.parse(text) for text in self.rule2text(func.func_common_args()).split(",")]
        power = self.parse("1" + self.rule2text(func.supexpr())).exp if func.supexpr() else 1
        letter = self.parse(self.rule2text(name))
        is_power_of_letter = func.supexpr() and func.supexpr().start.start < func.func_common_args().start.start
        if len(arguments) > 1 or name.getText() == "f" or not (arguments[0].is_Add or letter.is_number):
            return sympy.Pow(sympy.Function(name.getText())(*arguments), power, evaluate=False)
        base, other = (letter, arguments[0]) if is_power_of_letter else (arguments[0], letter)
        return sympy.Mul(sympy.Pow(base, power, evaluate=False), other, evaluate=False)

    def convert_atom(self, atom: Any) -> Formula:
        """Refuse a number with a base subscript, whose base the library would ignore."""
        if atom.number_subexpr() and atom.number_subexpr().subexpr():
            raise ValueError("a number in another base")
        return super().convert_atom(atom)


@functools.lru_cache(maxsize=4096)
def parse(latex: str) -> Formula | None:
    """Return the formula in normalised LaTeX, unevaluated, or None if it cannot be parsed."""
    text = _SUBSCRIPT.sub(_as_label, latex)
    if len(latex) > _MAX_CHARACTERS or _PROSE.search(text) or re.search(r"\d \d", text):
        return None
    text = _MISREAD_VARIABLE.sub(lambda variable: f"\\xi{_label(variable[0])}", TEXT.sub(r" \1", text))
    for pattern, replacement in _PARSER_RULES:
        text = pattern.sub(replacement, text)
    if not _CALCULUS.search(text):  # The parser takes the d of `bdx` for a differential.
        text = _LETTER_D.sub(lambda token: "{d}" if token["d"] else token[0], text)
    converter = _Converter(
        is_real=True,
        convert_degrees=_TRIGONOMETRY.search(text) is not None,
        config=ConversionConfig(lowercase_symbols=False),
    )
    try:
        formula = converter.parse(text)
    except Exception:  # The parser raises plain Exception. The caller flags None as unparsed.
        return None
    if text.lstrip().startswith("{") and isinstance(formula, sympy.FiniteSet) and len(formula) == 1:
        return formula.args[0]  # Bare braces only group.
    return formula if isinstance(formula, sympy.Expr | sympy.MatrixBase | sympy.Set) else None


def real_value(formula: Formula) -> Fraction | None:
    """Return the value of a real constant, to 40 digits if it is irrational. Anything else gives None."""
    if not isinstance(formula, sympy.Expr) or formula.is_Matrix or formula.free_symbols:
        return None
    value = _evaluated(formula)
    value = value if value.is_Rational else value.evalf(_DIGITS)
    if not (value.is_Rational or value.is_Float):
        return None
    value = sympy.Rational(value)
    return Fraction(value.p, value.q)


def same_formula(first: Formula, second: Formula, factor: Fraction = Fraction(1)) -> bool:
    """Return whether the first formula is exactly `factor` times the second, for all real values of their variables."""
    if isinstance(first, sympy.Set) or isinstance(second, sympy.Set):
        are_sets = isinstance(first, sympy.Set) and isinstance(second, sympy.Set)
        return are_sets and (first == second or bool(first.doit().symmetric_difference(second.doit()).is_empty))
    first, second = _evaluated(first), _evaluated(second) * sympy.Rational(factor)
    if first.is_Matrix or second.is_Matrix:
        are_alike = first.is_Matrix and second.is_Matrix and first.shape == second.shape
        return are_alike and all(map(same_formula, first, second))
    if any(formula.has(sympy.nan, sympy.zoo) for formula in (first, second)):
        return False
    return bool(first == second) or _is_zero(first - second)


def same_relation(first: tuple[Formula, Formula], second: tuple[Formula, Formula], keeps_sign: bool) -> bool:
    """Return whether moving terms and scaling turns one pair of sides into the other. An inequality keeps its sign."""
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (*first, *second)):
        return all(map(same_formula, first, second))
    differences = [_evaluated(left) - _evaluated(right) for left, right in (first, second)]
    if not keeps_sign:
        differences = [sympy.together(difference).as_numer_denom()[0] for difference in differences]
    first_difference, second_difference = differences
    point = next(_points(first_difference.free_symbols | second_difference.free_symbols))
    first_value, second_value = first_difference.subs(point), second_difference.subs(point)
    if first_value == 0 or second_value == 0 or (keeps_sign and not (first_value / second_value).is_positive):
        return False
    if not first_difference.free_symbols:
        return False
    return _is_zero(first_difference * second_value - second_difference * first_value)


def _as_label(subscript: re.Match[str]) -> str:
    r"""Write a subscript such as `\odot` or `\text{red}` as digits, so that the parser takes it for no formula."""
    if subscript["owner"] in _HAS_LIMITS or subscript["index"].isdigit():
        return subscript[0]
    return subscript["owner"] + _label(compact_text(subscript["index"]))


def _label(name: str) -> str:
    return f"_{{0{int.from_bytes(name.encode())}}}"


def _evaluated(formula: Formula) -> Formula:
    """Carry out the formula's operations, but not its derivatives: to SymPy, dx/dt is 0."""
    formula = _as_variables(formula, sympy.Derivative).doit()
    return _as_variables(formula.xreplace({sympy.Symbol("i", real=True): sympy.I}), AppliedUndef)


def _as_variables(formula: Formula, kind: type) -> Formula:
    """Turn each part of that kind, such as f(x), into a variable, which can be given values."""
    return formula.xreplace({part: sympy.Symbol(str(part), real=True) for part in formula.atoms(kind)})


def _points(variables: set[Any]) -> Iterator[dict[Any, Any]]:
    """Yield values for the variables, always the same ones: first positive, and then with other signs too."""
    generator = random.Random(0)
    for signs in _SIGNS_OF_POINTS if variables else [()]:
        signed = zip(sorted(variables, key=str), itertools.cycle(signs))
        yield {variable: sign * sympy.Rational(generator.randrange(3, 300) * 2 + 1, 101) for variable, sign in signed}


def _is_zero(difference: Formula) -> bool:
    """Return whether the formula is identically zero.

    Evaluating it at a few points is faster than `simplify`, and finds more identities.
    """
    if difference.has(sympy.oo, -sympy.oo):
        return False
    needs_simplify = difference.has(*_STEPWISE)
    for point in _points(difference.free_symbols):
        coarse, fine = (abs(difference.evalf(digits, subs=point, maxn=4 * digits)) for digits in (15, _DIGITS))
        if not (coarse.is_Number and fine.is_Number and coarse.is_finite and fine.is_finite):
            needs_simplify = True
        elif fine > coarse / 10**10 and coarse != 0:  # A rounding error shrinks with more digits, and a value stays.
            return False
    return not needs_simplify or bool(sympy.simplify(difference) == 0)
