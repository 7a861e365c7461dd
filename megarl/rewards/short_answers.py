"""Exact match and F1 for short answers. Text is normalised as in SQuAD, except that numbers are kept intact."""

import re
import unicodedata
from collections import Counter

from megarl.rewards.final_answers import answer_span

_ARTICLES = ("a", "an", "the")
_DASHES = str.maketrans(dict.fromkeys("\u2010\u2012\u2013\u2014\u2212", "-") | {"\u2044": "/"})
_NUMBER = re.compile(
    r"""(
        (?:(?<![\w-])-[$€£]?)?   # A sign, but not the hyphen of COVID-19.
        (?:(?<![\w.])\.)?        # The point of .5
        \d+(?:[-.,/:]\d+)*
    )""",
    re.VERBOSE,
)
_THOUSANDS_COMMA = re.compile(r",(?=\d{3}(?!\d))")
_ZERO_DECIMALS = re.compile(r"^(-?\d+)\.0{1,2}$")


def final_answer(text: str) -> str:
    """Return the last `<answer>` span or, without one, the whole text."""
    span = answer_span(text)
    return text.strip() if span is None else span


def words(text: str) -> list[str]:
    """Return the words in lower case, without punctuation or articles unless there is nothing else.

    A number keeps its sign and the punctuation between its digits, so that -5 is not 5 and 3.14 is not 314.
    """
    folded = unicodedata.normalize("NFKC", text).casefold().translate(_DASHES)
    pieces = _NUMBER.split(folded)
    pieces[0::2] = map(_without_punctuation, pieces[0::2])
    pieces[1::2] = map(_plain_number, pieces[1::2])
    bare = "".join(pieces).split()
    return [word for word in bare if word not in _ARTICLES] or bare or folded.split()


def exact_match(answer: str, golds: list[str]) -> float:
    """Return 1 if the answer has the same words as a gold answer, and otherwise 0."""
    return float(words(answer) in map(words, golds))


def f1(answer: str, golds: list[str]) -> float:
    """Return the best F1 score of the answer's words against those of any gold answer."""
    predicted = Counter(words(answer))
    counts = [Counter(words(gold)) for gold in golds]
    return max((2 * (predicted & gold).total() / (predicted + gold).total() for gold in counts), default=0.0)


def _without_punctuation(text: str) -> str:
    return "".join(letter for letter in text if not unicodedata.category(letter).startswith("P"))


def _plain_number(number: str) -> str:
    return _ZERO_DECIMALS.sub(r"\1", _THOUSANDS_COMMA.sub("", number))
