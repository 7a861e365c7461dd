"""Parses the verdict in a judge's reply. An ambiguous reply has none."""

import re

_DECORATION = re.compile(r"[*_`\"#{}\[\]]|</?(?:answer|verdict)>")
_SENTENCE_END = re.compile(r"[.!\n]")

_LABEL = r"(?:(?:final )?(?:verdict|answer|judge?ment)\W+|(?:so|therefore|thus),? )?"
_ASKED_WORD = r"(?P<word>correct|incorrect)"
_ANY_WORD = r"(?P<word>correct|incorrect|yes|no)"
_SUBJECT = r"(?:the (?:prediction|predicted answer|answer)|it|this|that|they)"
_STATEMENT = rf"(?:{_SUBJECT} (?:is|are) )?(?P<negation>not )?(?P<word>correct|incorrect|equivalent|wrong)"
# A verdict must stand alone, since "Correct answer: Lisbon" and "No doubt" are not verdicts.
_CLAUSE_END = r"\s*?(?:$|[\n.,;!]|[-\u2013\u2014] |\(| because\b)"

_OPENINGS = [
    re.compile(rf"\W*{_LABEL}{_ANY_WORD}{_CLAUSE_END}"),
    re.compile(rf"\W*{_LABEL}{_STATEMENT}(?!, but){_CLAUSE_END}"),
    re.compile(rf"\W*{_LABEL}(?P<word>incorrect)\b"),
]
# A closing yes or no could answer a question that the judge has asked itself.
_CLOSING = re.compile(rf"\W*(?:(?:yes|no), )?{_LABEL}{_STATEMENT}")
# Reasoning without markers may open with "Yes, but wait", so a cut-off reply needs the very word that was asked for.
_OPENING_OF_CUT_OFF = re.compile(rf"\W*{_LABEL}{_ASKED_WORD} *(?:$|[\n.])")


def read_verdict(reply: str, is_cut_off: bool = False) -> bool | None:
    """Return the verdict at the start or the end of a reply, or None if there is none or the two differ."""
    text = _DECORATION.sub("", reply.lower().replace("\u2019", "'").replace("n't", " not"))
    if is_cut_off:
        matches = [_OPENING_OF_CUT_OFF.match(text)]
    else:
        last_sentence = _SENTENCE_END.split(text.rstrip(".! \r\n"))[-1]
        matches = [*(opening.match(text) for opening in _OPENINGS), _CLOSING.fullmatch(last_sentence)]
    verdicts = {_approves(match) for match in matches if match}
    return verdicts.pop() if len(verdicts) == 1 else None


def _approves(match: re.Match[str]) -> bool:
    return (match["word"] in ("correct", "equivalent", "yes")) != bool(match.groupdict().get("negation"))
