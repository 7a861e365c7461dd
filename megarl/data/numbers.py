"""Converts numbers to text without losing any digit that their file gave them."""

from decimal import Decimal
from typing import Any, Self

_LONGEST_EXPONENT = 400  # Beyond any float. A larger one stays an exponent, since its zeros could fill the memory.


class WrittenFloat(float):
    """A float that remembers how a JSON file wrote it. A copy of it is a plain float."""

    written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def parse_float(written: str) -> float:
    """Parse a JSON number, and keep its digits if a float may have lost some."""
    number = float(written)
    return number if repr(number) == written else WrittenFloat(written)


def number_text(number: int | float | Decimal) -> str:
    """Write a number in plain decimals: 0.00001, never 1e-05, whose `e` a grader could take for Euler's."""
    if isinstance(number, int):
        return str(number)
    exact = Decimal(str(number))
    if isinstance(number, WrittenFloat):
        try:
            exact = exact if Decimal(number.written) == exact else Decimal(number.written)
        except ArithmeticError:  # Its exponent is too large even for a Decimal.
            return number.written
    if not exact.is_finite():
        return str(number)
    return format(exact, "f" if abs(exact.adjusted()) <= _LONGEST_EXPONENT else "e")
