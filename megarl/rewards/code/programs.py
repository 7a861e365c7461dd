"""Finds the program in a response."""

import re

from markdown_it import MarkdownIt

from megarl.core.records import RewardContext
from megarl.rewards.code.asserts import defined_names
from megarl.rewards.final_answers import answer_part, answer_span

_LANGUAGES = ("python", "python3", "py", "")
_FENCE_AFTER_TEXT = re.compile(r"(?<=[^\s`]) *(?=```py\w* *\r?$)", re.MULTILINE | re.IGNORECASE)
_markdown = MarkdownIt().disable("html_block")


def find_program(response: str, context: RewardContext, wanted: frozenset[str] = frozenset()) -> str | None:
    """Return the last block of Python that defines a wanted name, or the last block, or else the whole answer.

    Models often follow their program with a block that shows its use or its output.
    """
    if (text := answer_part(response, context.reasoning)) is None:
        return None
    text = _FENCE_AFTER_TEXT.sub("\n", answer_span(text) or text)
    if isinstance(context.prompt, str) and context.prompt.count("```") % 2:  # The prompt has opened the block.
        text = f"```python\n{text}"
    fences = [token for token in _markdown.parse(text) if token.type == "fence"]
    blocks = [(fence.info.strip().lower(), fence.content) for fence in fences if fence.content.strip()]
    ranked = [
        (bool(defined_names(code) & wanted), bool(language), place, code)
        for place, (language, code) in enumerate(blocks)
        if language in _LANGUAGES
    ]
    if ranked:
        return max(ranked)[-1]
    return text if text.strip() and not fences else None
