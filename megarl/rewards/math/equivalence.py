"""The rules by which an answer equals a gold answer. docs/rewards.md lists them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from megarl.rewards.math import symbolic
from megarl.rewards.math.notation import TEXT, compact_text
from megarl.rewards.math.numbers import Number, read_number
from megarl.rewards.math.structure import Answer, Compound, Option, Relation, Value, has_fixed_order
from megarl.rewards.math.units import PERCENT, units_agree

_SET_OPERATION = re.compile(r"\\(?:cup|cap|setminus|emptyset|mathbb\{R\})")
_CLOCK_TIME = re.compile(r"[0-2]?\d:[0-5]\d(?::[0-5]\d)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4}")
_VARIABLE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]")
_CAPITALS = re.compile(r"[A-Z]{3,}")  # An ordering or an acronym, in which the order of the letters counts.


@dataclass(frozen=True)
class Comparison:
    """Compares answers. By default the only tolerance is for the rounding of a long decimal."""

    tolerance: Fraction = Fraction(0)  # Relative. It does not apply to integers or halves, such as RISE's ratings.
    ignores_case: bool = False

    def same(self, gold: Answer, answer: Answer) -> bool:
        """Return whether the answer is right for the gold answer."""
        if gold == answer or self._same_parts(gold, answer):
            return True
        if isinstance(gold, Value) and isinstance(answer, Value):
            return False
        are_sets = _SET_OPERATION.search(gold.latex + answer.latex) is not None
        return are_sets and _same_formula(gold.latex, answer.latex)

    def _same_parts(self, gold: Answer, answer: Answer) -> bool:
        """Compare two answers by the rule for their two types."""
        match gold, answer:
            case Value(), Value():
                return self._same_value(gold, answer)
            case Relation(), Relation():
                return self._same_relation(gold, answer)
            case Compound(), Compound():
                return self._same_compound(gold, answer)
            case Option(), Option():
                has_both = gold.value is not None and answer.value is not None
                return gold.letter == answer.letter and (not has_both or self._same_if_given(gold.value, answer.value))
            case Relation(), _:
                return gold.name is not None and self._same_if_given(gold.value, answer)
            case _, Relation():
                return self._same_if_given(gold, answer.value)
            case _, Compound(brackets=""):
                return all(self.same(gold, item) for item in answer.items)  # Any other item would be a hedge.
            case Compound(brackets="", items=[item]), _:
                return self.same(item, answer)
            case Option(), _:
                is_letter = compact_text(answer.latex).strip("()") == gold.letter.lower()
                return is_letter or self._same_if_given(gold.value, answer)
            case _, Option():
                is_letter = compact_text(gold.latex).strip("()") == answer.letter.lower()
                return is_letter or self._same_if_given(gold, answer.value)
        return False

    def _same_if_given(self, gold: Answer | None, answer: Answer | None) -> bool:
        return gold is not None and answer is not None and self.same(gold, answer)

    def _same_compound(self, gold: Compound, answer: Compound) -> bool:
        """Compare lists and sets in any order, and tuples and intervals in order."""
        if not gold.brackets and not answer.brackets:
            is_named = all(isinstance(item, Relation) for item in answer.items)
            if is_named or not has_fixed_order(gold):
                return self._same_in_any_order(gold.items, answer.items)
        elif not answer.brackets and all(self.same(gold, item) for item in answer.items):
            return True
        elif not gold.brackets and len(gold.items) == 1:
            return self.same(gold.items[0], answer)
        elif gold.brackets != answer.brackets:
            # A tuple may be written without its parentheses, but it is no set.
            is_set = any(group.latex.startswith(r"\{") or r"\cup" in group.latex for group in (gold, answer))
            if is_set or {gold.brackets, answer.brackets} != {"", "()"} or r"\text{or}" in answer.latex:
                return False
        return len(gold.items) == len(answer.items) and all(map(self.same, gold.items, answer.items))

    def _same_in_any_order(self, gold: Sequence[Answer], answers: Sequence[Answer]) -> bool:
        if len(gold) != len(answers):
            return False
        unmatched = list(answers)
        for item in gold:
            match = next((answer for answer in unmatched if self.same(item, answer)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _same_relation(self, gold: Relation, answer: Relation) -> bool:
        """Compare equations or inequalities, either of which may be rearranged and scaled."""
        if compact_text(gold.latex) == compact_text(answer.latex):
            return True
        names = [compact_text(relation.name or relation.sides[0]) for relation in (gold, answer)]
        if names[0] == names[1] and self._same_if_given(gold.value, answer.value):
            return True
        if gold.operators != answer.operators or r"\in" in gold.operators:
            return False
        gold_sides, sides = ([symbolic.parse(side) for side in relation.sides] for relation in (gold, answer))
        if any(side is None for side in (*gold_sides, *sides)):
            return False
        return all(
            symbolic.same_relation(gold_pair, pair, keeps_sign=operator not in ("=", r"\ne"))
            for gold_pair, pair, operator in zip(pairwise(gold_sides), pairwise(sides), gold.operators, strict=True)
        )

    def _same_value(self, gold: Value, answer: Value) -> bool:
        """Compare single values, allowing for a missing unit or for a percentage written as a fraction."""
        whole = [compact_text(value.latex) for value in (gold, answer)]
        are_words = _is_phrase(gold) or _is_phrase(answer)
        if whole[0] == whole[1] or ((are_words or self.ignores_case) and whole[0].casefold() == whole[1].casefold()):
            return True
        if _is_phrase(gold) or not units_agree(gold.unit, answer.unit):
            return False
        factors = [Fraction(1)]
        if gold.unit.issuperset(PERCENT) != answer.unit.issuperset(PERCENT):
            factors.append(Fraction(100) if gold.unit.issuperset(PERCENT) else Fraction(1, 100))
        if any(self._same_magnitude(gold.magnitude, answer.magnitude, factor) for factor in factors):
            return True
        # What looks like a unit may be a product: `2km` is `2mk`.
        may_be_product = bool(gold.unit) != bool(answer.unit) and all(map(_VARIABLE.search, whole))
        return may_be_product and _same_formula(gold.latex, answer.latex)

    def _same_magnitude(self, gold: str, answer: str, factor: Fraction) -> bool:
        """Return whether the gold answer is `factor` times the answer."""
        texts = [compact_text(gold), compact_text(answer)]
        if texts[0] == texts[1] and factor == 1:
            return True
        if any(_CLOCK_TIME.fullmatch(text) for text in texts) and all(":" in text for text in texts):
            return texts[0].lstrip("0") == texts[1].lstrip("0")  # 4:30 is not the ratio 2:15.
        if any(_DATE.fullmatch(text) for text in texts):
            return re.sub(r"\b0", "", texts[0]) == re.sub(r"\b0", "", texts[1])
        if any(text.count(":") > 1 for text in texts):
            return _same_ratio(gold.split(":"), answer.split(":"))
        expected, given = map(read_number, texts)
        if expected is None or given is None:
            if _same_formula(gold, answer, factor):
                return True
            if not (self.tolerance or any(number and number.last_place for number in (expected, given))):
                return False
            expected, given = expected or _constant(gold), given or _constant(answer)
        return expected is not None and given is not None and self._is_close(expected, given.scaled(factor))

    def _is_close(self, gold: Number, answer: Number) -> bool:
        if gold.approximates(answer.value) or answer.approximates(gold.value):
            return True
        allowed = self.tolerance * max(abs(gold.value), abs(answer.value))
        return (2 * gold.value).denominator != 1 and abs(gold.value - answer.value) <= allowed


def is_parsed(answer: Answer) -> bool:
    """Return whether every part of the answer can be parsed. Any other part can only be compared as text."""
    match answer:
        case Compound():
            return all(map(is_parsed, answer.items))
        case Relation(name=None) | Relation(value=None):
            return all(symbolic.parse(side) is not None for side in answer.sides)
        case Relation() | Option():
            return answer.value is None or is_parsed(answer.value)
    is_plain = read_number(compact_text(answer.magnitude)) is not None or _is_phrase(answer)
    return is_plain or symbolic.parse(answer.magnitude) is not None


def _is_phrase(value: Value) -> bool:
    """Return whether the value is nothing but words."""
    text = compact_text(value.magnitude)
    has_word = any(len(word) > 1 for word in TEXT.findall(value.magnitude)) or _CAPITALS.fullmatch(text) is not None
    return has_word and re.fullmatch(r"(?:[^\W\d_]|[-.'])+", text) is not None


def _same_formula(gold: str, answer: str, factor: Fraction = Fraction(1)) -> bool:
    expected, given = symbolic.parse(gold), symbolic.parse(answer)
    return expected is not None and given is not None and symbolic.same_formula(expected, given, factor)


def _same_ratio(gold: list[str], answer: list[str]) -> bool:
    """Return whether the terms are in proportion. The parser would divide them, and so take 1:2:3 for 1:3:2."""
    if len(gold) != len(answer) or any(terms[0].strip() == "0" for terms in (gold, answer)):
        return False
    pairs = zip(gold[1:], answer[1:], strict=True)
    return all(_same_formula(f"({expected})/({gold[0]})", f"({given})/({answer[0]})") for expected, given in pairs)


def _constant(latex: str) -> Number | None:
    """Return the value of a formula without variables, or None for any other."""
    value = symbolic.real_value(symbolic.parse(latex))
    return None if value is None else Number(value)
