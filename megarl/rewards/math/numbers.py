"""Parses plain numbers and compares them exactly. Most answers are such numbers, and they need no SymPy."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

_DECIMAL = r"\d+(?:\.\d+)?"
_POWER = r"10\^\{(?P<power>[-+]?\d{1,4})\}"
_SCIENTIFIC = re.compile(rf"(?P<sign>[-+]?)(?P<digits>{_DECIMAL})(?:(?:\\times|\\cdot){_POWER})?")
_POWER_OF_TEN = re.compile(rf"(?P<sign>[-+]?){_POWER}")
_FRACTIONS = (
    re.compile(rf"(?P<sign>[-+]?)\\frac\{{(?P<top>-?{_DECIMAL})\}}\{{(?P<bottom>-?{_DECIMAL})\}}"),
    re.compile(rf"(?P<sign>[-+]?)(?P<top>{_DECIMAL})/(?P<bottom>{_DECIMAL})"),
)

_MIN_DIGITS = 5  # A decimal with fewer significant digits is taken to be exact.
_MAX_ERROR = Fraction(5, 10**7)  # The error of rounding to six decimal places.
_FLOAT_DIGITS = 15  # A decimal with this many digits was printed from a float, perhaps a float32.
_FLOAT_ERROR = Fraction(1, 10**7)


@dataclass(frozen=True)
class Number:
    """An exact value, with the precision that it was written in."""

    value: Fraction
    last_place: Fraction | None = None  # The place value of a decimal's last digit: 0.01 for 3.14.

    def scaled(self, factor: Fraction) -> "Number":
        """Return the number multiplied by `factor`."""
        return Number(self.value * factor, self.last_place and self.last_place * factor)

    def approximates(self, value: Fraction) -> bool:
        """Return whether this number equals `value`, or is `value` rounded or truncated to a long decimal."""
        error = abs(self.value - value)
        if error == 0 or self.last_place is None or error > _MAX_ERROR:
            return error == 0
        digits = abs(self.value) / self.last_place
        if digits >= 10 ** (_FLOAT_DIGITS - 1):
            return error <= abs(value) * _FLOAT_ERROR
        is_truncated = abs(self.value) < abs(value) and error < self.last_place
        return digits >= 10 ** (_MIN_DIGITS - 1) and (error <= self.last_place / 2 or is_truncated)


def read_number(text: str) -> Number | None:
    """Parse an integer, a decimal, a fraction or scientific notation. Return None for anything else."""
    if match := _SCIENTIFIC.fullmatch(text):
        places = len(match["digits"].partition(".")[2])
        number = Number(exact(match["sign"] + match["digits"]), Fraction(1, 10**places) if places else None)
        return number.scaled(Fraction(10) ** int(match["power"] or 0))
    if match := _POWER_OF_TEN.fullmatch(text):
        return Number(exact(match["sign"] + "1") * Fraction(10) ** int(match["power"]))
    for pattern in _FRACTIONS:
        if (match := pattern.fullmatch(text)) and exact(match["bottom"]):
            return Number(exact(match["sign"] + "1") * exact(match["top"]) / exact(match["bottom"]))
    return None


def exact(decimal: str) -> Fraction:
    """Return the decimal's exact value. Unlike int(), Decimal takes any number of digits."""
    return Fraction(Decimal(decimal))
