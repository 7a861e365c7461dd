"""Finds the program in a response."""

import re

from markdown_it import MarkdownIt

from megarl.core.records import RewardContext
from megarl.rewards.code.asserts import defined_names
from megarl.rewards.final_answers import answer_part, answer_span

_LANGUAGES = ("python", "python3", "py", "")
_FENCE_AFTER_TEXT = re.compile(r"(?<=[^\s`]) *(?=```py\w* *\r?$)", re.MULTILINE | re.IGNORECASE)
_FENCE_AFTER_CODE = re.compile(r"^[^`\n]*[^\s`](?=``` *\r?$)", re.MULTILINE)
_FENCE_LINE = re.compile(r"^ *```(\w*)[^`\n]*$", re.MULTILINE)  # It captures the language.
_markdown = MarkdownIt().disable("html_block")


def find_program(response: str, context: RewardContext, wanted: frozenset[str] = frozenset()) -> str | None:
    """Return the last block of Python that defines a wanted name, or the last block, or else the whole answer.

    Models often follow their program with a block that shows its use or its output.
    """
    if (text := answer_part(response, context.reasoning)) is None:
        return None
    text = _with_fences_on_own_lines(answer_span(text) or text)
    if isinstance(context.prompt, str) and _continues_block(context.prompt, text):
        text = f"```python\n{text}"
    blocks = fenced_blocks(text)
    ranked = [
        (bool(defined_names(code) & wanted), bool(language), place, code)
        for place, (language, code) in enumerate(blocks)
        if language in _LANGUAGES and code.strip()
    ]
    if ranked:
        return max(ranked)[-1]
    return text if text.strip() and not blocks else None


def fenced_blocks(text: str) -> list[tuple[str, str]]:
    """Return the language and the code of each block."""
    return [(token.info.strip().lower(), token.content) for token in _markdown.parse(text) if token.type == "fence"]


def _with_fences_on_own_lines(text: str) -> str:
    """Models and prompts open a block after words, and close one after code, where Markdown sees no fence."""
    return _FENCE_AFTER_CODE.sub("\\g<0>\n", _FENCE_AFTER_TEXT.sub("\n", text))


def _continues_block(prompt: str, response: str) -> bool:
    """Return whether the prompt ends within a block, and the response does not open one of its own.

    A prompt may also just mention a fence, to say how to answer.
    """
    is_open = len(_FENCE_LINE.findall(_with_fences_on_own_lines(prompt))) % 2 == 1
    return is_open and not any(_FENCE_LINE.findall(response)[:1])
