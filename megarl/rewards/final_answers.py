"""Extracts a response's final answer: after its reasoning, and in the form that the prompt asks for."""

import re
from typing import Literal

from megarl.core.records import Messages, ReasoningMarkers, prompt_text
from megarl.data.boxed import last_boxed

AnswerForm = Literal["boxed", "hashes", "answer_line", "tags", "sentence"]

_ASKS_FOR_BOX = re.compile(r"\\boxed|boxed\s*\{|answer (?:in|inside|within) a box|box (?:the|your) (?:final )?answer")
_HASHES_BUT_NO_HEADING = re.compile(r"(?<!#)(?<!^)####(?!#)|^####(?!#)(?! +[A-Z][a-z])", re.MULTILINE)
_ANSWER_LABEL = re.compile(r"""(?:Answer|ANSWER|(?:[Ff]inal |["'`])answer)\**:""")
_ANSWER_LABEL_AT_END = re.compile(r"answer\**:\**\s*\Z", re.IGNORECASE)
_ASKS_FOR_SENTENCE = re.compile(
    r"""(?:["'`\u201c]|with:? |form(?:at)?:? )(?:(?:so|therefore|thus),? )?the (?:final |correct |best )?answer is""",
    re.IGNORECASE,
)

_MARKERS = {
    "hashes": re.compile(r"####(?!#)"),
    "answer_line": re.compile(r"\banswer[*_]*\s*[:\uff1a]", re.IGNORECASE),
    "sentence": re.compile(r"\banswer is\b", re.IGNORECASE),
}
_LEADING_LABEL = re.compile(r"^[*_\s]*(?:the )?(?:final )?answer\b[*_]*(?: is\b)?\s*:?", re.IGNORECASE)
_DISPLAY_MATH = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>|</s>|</answer>|I hope it is correct")
_PROSE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}")
_NUMBER_AND_WORDS = re.compile(r"\W*\d[\d,]*(?:\.\d+)? \D+")
_ENDS_IN_BOX_AND_OR = re.compile(r"\}(?:[\s$,]|\\[()\[\], ]|\\quad|\\text\{)*or(?:[\s$}]|\\[()\[\], ]|\\quad)*\Z")
_LONGEST_GAP = 60  # Characters between two boxes that "or" joins.


def answer_part(response: str, reasoning: ReasoningMarkers | None) -> str | None:
    """Return what follows the response's reasoning, or None if a block of reasoning is never closed."""
    if reasoning is None:
        return response
    _, closing, rest = response.rpartition(reasoning.closing)
    if reasoning.opening in rest or (reasoning.is_opened_by_prompt and not closing):
        return None
    return rest


def asked_form(prompt: str | Messages) -> AnswerForm | None:
    """Return the form in which the prompt asks for the answer, or None if it names none. A box has priority."""
    text = prompt_text(prompt)
    if _ASKS_FOR_BOX.search(text):
        return "boxed"
    if "<answer>" in text:
        return "tags"
    if "####" in text and _HASHES_BUT_NO_HEADING.search(text):
        return "hashes"
    lines = text.splitlines()
    if _ANSWER_LABEL_AT_END.search(text):
        # The response itself completes this line, as it would the lines of any examples before it.
        lines = [line for line in lines[:-1] if not _ANSWER_LABEL.match(line)]
    if any(_ANSWER_LABEL.search(line) for line in lines):
        return "answer_line"
    return "sentence" if _ASKS_FOR_SENTENCE.search(text) else None


def write_answer(answer: str, form: AnswerForm) -> str:
    """Return a short response that gives the answer in that form."""
    endings = {
        "boxed": f"\\boxed{{{answer}}}",
        "hashes": f"#### {answer}",
        "answer_line": f"Answer: {answer}",
        "tags": f"<answer>{answer}</answer>",
        "sentence": f"The answer is {answer}.",
    }
    return f"That settles it.\n{endings[form]}"


def marked_answer(text: str, form: AnswerForm, accepts_box: bool) -> str | None:
    """Return the last answer in that form. With `accepts_box`, fall back on a box if that form is missing."""
    if form == "boxed":
        return _boxed_answer(text)
    line = _tagged_answer(text) if form == "tags" else _line_after(_MARKERS[form], text)
    boxed = _boxed_answer(text) if accepts_box else None
    if line is None or boxed is None:
        return boxed if line is None else line
    # Models also write `#### Step 2` as a heading, and whole sentences after `Answer:`.
    return line if bare_answer(line) or _NUMBER_AND_WORDS.fullmatch(line) else boxed


def bare_answer(text: str) -> str | None:
    """Return the text if it is one line of mathematics with no words around it, and otherwise None."""
    line = text.strip()
    return None if not line or _PROSE.search(line) or "\n" in line or "\\boxed" in line else line


def _boxed_answer(text: str) -> str | None:
    """Return the last box. Boxes with nothing but "or" between them are one answer that names them all."""
    answers: list[str] = []
    while (boxed := last_boxed(text)) is not None:
        answers.insert(0, boxed)
        text = text.rpartition("\\boxed{")[0]
        if not _ENDS_IN_BOX_AND_OR.search(text[-_LONGEST_GAP:]):
            break
    return " \\text{ or } ".join(answers) if answers else None


def answer_span(text: str) -> str | None:
    """Return the content of the last pair of `<answer>` tags, or None if there is none."""
    before, closing, _ = text.rpartition("</answer>")
    _, opening, span = before.rpartition("<answer>")
    return span.strip() if closing and opening else None


def _tagged_answer(text: str) -> str | None:
    span = answer_span(text)
    return _boxed_answer(span) or span if span else None


def _line_after(marker: re.Pattern[str], text: str) -> str | None:
    """Return the rest of the last marker's line or, if that is empty, the next line."""
    pieces = marker.split(text)
    if len(pieces) == 1:
        return None
    rest = pieces[-1]
    if not rest.strip() and len(pieces) > 2 and "\n" not in pieces[-2]:
        rest = pieces[-2]  # `#### 72 ####`
    rest = _LEADING_LABEL.sub("", _CONTROL_TOKEN.sub("\n", rest)).lstrip("*_:` \t\r\n")
    display = _DISPLAY_MATH.match(rest)
    line = " ".join(display[0].split()) if display else rest.partition("\n")[0]
    if "\\boxed{" in line:
        return _boxed_answer(line)
    return re.sub(r"(?<!\d)\*\*|\*\*(?!\d)", "", line).rstrip("*_`. \t\r") or None  # Bold type, but not 2**3.
