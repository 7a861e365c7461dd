"""Finds which option of a multiple-choice question a response picks, and which option is right."""

import re
import string
import unicodedata
from typing import Any

from megarl.core.records import Problem
from megarl.data.fields import CHOICE_FIELDS
from megarl.rewards.gold import accepted_answers

Options = dict[str, str]  # The text of each option, by its capital letter.

_OPTION_COLUMNS = ("{}", "option_{}", "option{}", "choice_{}", "op{}")
_MARKUP = re.compile(r"\\(?:text[a-z]*|math[a-z]*|boxed|left|right)\b|\\[()\[\],;! ]|[{}$*`\"]|<\|\w+\|>|</s>")
_LABEL = r"(?i:(?:option|choice|letter) )?"
_LETTER_ALONE = re.compile(rf"{_LABEL}[(\[]? ?(?P<letter>[A-Za-z]) ?[)\]]?[.:]?")
_LETTER_AND_TEXT = re.compile(
    rf"""{_LABEL}(?:
        [(\[](?P<bracketed>[A-Za-z])[)\]][.:,]?
      | (?P<punctuated>[A-Za-z](?=\))|[A-Z])(?:[).:,]|\ [-\u2013\u2014](?=\ ))
      | (?P<plain>[B-HJ-Z]|A(?=\ (?:is|because|since|or|and|\())|I(?=\ (?:is|because|since|or|and|\()))(?=\ )
    )\ ?(?P<text>.+)""",
    re.VERBOSE,
)
# A letter on its own, but not the article A, the pronoun I, or part of "25 °C" or "X-ray".
_MENTION = re.compile(r"(?<![\w°'-])(?![AI] (?!(?:or|and|is)\b)[a-z]|I')[A-Z](?![\w'-])|(?<=\()[a-z](?=\))")
_STATEMENT = re.compile(
    r"""\b(?:answer|(?:correct|right|best)\ (?:option|choice))
    (?:\ is\b[*_]*:?|[*_"]*\s*:)[*_]*\s*   # "is" or a colon, perhaps in bold type or in JSON.
    (?P<answer>[^\n]+)""",
    re.IGNORECASE | re.VERBOSE,
)
_OPTION_LINE = re.compile(r"^[^\w\n]*([A-Z])(?:[).:]|[^\w\n]*$)", re.MULTILINE)
_HEDGE = re.compile(r"^(?:or|and) |\b(?:or|and) \(?[A-Za-z]\)?\.?$|^is (?:not|wrong|incorrect|false)\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=[\w)\]])\. (?=[A-Z][a-z]|[AI] [a-z])(?!Or\b|Maybe\b|Perhaps\b)")
_LETTERS_WITHOUT_OPTIONS = "ABCDEFGHIJ"


def stated_answer(text: str) -> str:
    """Return what follows the text's last "answer is" or "Answer:", or else its first paragraph."""
    if statements := _STATEMENT.findall(text):
        return str(statements[-1])
    first = text.strip().partition("\n\n")[0]
    return "" if len(set(_OPTION_LINE.findall(text))) > 1 else first  # A list of the options is not an answer.


def read_options(extra_info: dict[str, Any] | None) -> tuple[Options, Options]:
    """Return the row's options, and the labels that the row gives them if it has its own, as ARC does."""
    fields = {str(key).lower(): value for key, value in (extra_info or {}).items() if value is not None}
    found = next((fields[name] for name in CHOICE_FIELDS if name in fields), None)
    if isinstance(found, dict) and "text" in found:
        labels, texts = found.get("label", []), found["text"]
    elif isinstance(found, dict):
        given = {label: text for label, text in found.items() if text is not None}
        labels, texts = list(given), list(given.values())
    elif isinstance(found, list | tuple) and all(isinstance(item, dict) for item in found):
        labels, texts = [item.get("label") for item in found], [item.get("text") for item in found]
    else:
        labels, texts = [], found if isinstance(found, list | tuple) else _option_columns(fields)
    names = [str(label).upper() for label in labels]
    letters = names if names and set(names) <= set(string.ascii_uppercase) else list(string.ascii_uppercase)
    options = {letter: _without_own_letter(str(text), letter) for letter, text in zip(letters, texts, strict=False)}
    return options, dict(zip(letters, names, strict=False))


def chosen_letter(answer: str, options: Options) -> str | None:
    """Return the one option that the answer picks, by its letter or its text. A hedge picks none."""
    answer = _clean(answer)
    if match := _LETTER_ALONE.fullmatch(answer):
        letter = match["letter"].upper()
        if letter in options or not options:
            return letter
    if by_text := _options_with_text(answer, options):
        return by_text[0]
    if not (match := _LETTER_AND_TEXT.fullmatch(answer)):
        return None
    letter = (match["bracketed"] or match["punctuated"] or match["plain"]).upper()
    named = _options_with_text(_SENTENCE_END.split(match["text"])[0], options)
    if named:
        return letter if letter in named else None
    sentence = _SENTENCE_END.split(answer)[0]
    if _HEDGE.search(match["text"].strip("()")):
        return None
    mentioned = {mention.upper() for mention in _MENTION.findall(sentence)} & set(options or _LETTERS_WITHOUT_OPTIONS)
    return letter if mentioned <= {letter} else None


def gold_letters(problem: Problem, kind: str) -> set[str]:
    """Return the letters of the right options. `kind` is `reward.choice_gold`. Raise ValueError if that is unclear."""
    options, labels = read_options(problem.extra_info)
    golds = accepted_answers(problem.answer)
    if not golds:
        raise ValueError("the row has no gold answer.")
    # In MMLU, the number 2 is an index even where an option has the text "2".
    is_index = type(problem.raw_answer) is int and _has_text_list(problem.extra_info)
    return {letter for gold in golds for letter in _gold_letters(gold.strip(), options, labels, kind, is_index)}


def _gold_letters(gold: str, options: Options, labels: Options, kind: str, is_index: bool) -> list[str]:
    """Return the options that one gold answer names, as a letter, a label, an index or an option's text."""
    by_text = _options_with_text(_clean(gold), options)
    is_number = re.fullmatch(r"\d+(?:\.0)?", gold) is not None
    if kind == "text":
        letters = by_text
    elif not is_number:
        letter = chosen_letter(gold, options)
        letters = by_text if letter in by_text else [letter] if letter and (letter in options or not options) else []
    elif kind == "auto" and gold in labels.values():
        letters = [letter for letter, label in labels.items() if label == gold]
    elif kind == "auto" and not options:
        raise ValueError(f"the gold answer {gold} may count from 0 or from 1. Set reward.choice_gold.")
    else:
        index = int(float(gold)) - (kind == "index_from_1")
        letters = list(options or string.ascii_uppercase)[index : index + 1] if index >= 0 else []
        if kind == "auto" and not is_index and by_text and letters and letters[0] not in by_text:
            raise ValueError(
                f"the gold answer {gold} is the index of option {letters[0]} and the text of option {by_text[0]}. "
                "Set reward.choice_gold."
            )
        letters = letters or (by_text if kind == "auto" else [])
    if not letters:
        raise ValueError(
            f"the gold answer {gold[:40]!r} is none of the {len(options)} options in the row's `choices` or `options`. "
            "If it is an index from 1, set reward.choice_gold=index_from_1."
        )
    return letters


def _has_text_list(extra_info: dict[str, Any] | None) -> bool:
    """Return whether the row has its options as a list of strings."""
    lists = [value for key, value in (extra_info or {}).items() if str(key).lower() in CHOICE_FIELDS]
    return any(isinstance(texts, list) and all(isinstance(text, str) for text in texts) for texts in lists)


def _option_columns(fields: dict[str, Any]) -> list[Any]:
    """Return the options of a row that has a column for each, such as A to D or option_a to option_d."""
    for pattern in _OPTION_COLUMNS:
        texts = []
        for letter in string.ascii_lowercase:
            if pattern.format(letter) not in fields:
                break
            texts.append(fields[pattern.format(letter)])
        if len(texts) > 1:
            return texts
    return []


def _without_own_letter(text: str, letter: str) -> str:
    """Remove a prefix such as "B. " or "(B)" from the text of option B."""
    return re.sub(rf"^\(?{letter}(?:\)|[.:] )\s*", "", _clean(text))


def _options_with_text(text: str, options: Options) -> list[str]:
    """Return the options that have this text. Case counts only where it tells options apart, as with Co and CO."""
    wanted = text.rstrip(".").replace(" ", "")
    texts = {letter: option.rstrip(".").replace(" ", "") for letter, option in options.items()}
    exact = [letter for letter, option in texts.items() if option == wanted]
    return exact or [letter for letter, option in texts.items() if option.casefold() == wanted.casefold()]


def _clean(text: str) -> str:
    return " ".join(_MARKUP.sub(" ", unicodedata.normalize("NFKC", text)).split()).replace(" .", ".")
