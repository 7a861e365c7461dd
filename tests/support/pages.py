"""Helpers that read the Markdown pages of the manual."""

import re
from collections import Counter

from markdown_it import MarkdownIt

from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def page_name(page):
    return str(page.relative_to(ROOT))


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _inline_tokens(page):
    return [child for token in parse(page) for child in token.children or []]


def links(page):
    """Return the targets of the page's links and images, except those on the web."""
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in _inline_tokens(page)]
    return [target for target in targets if target and not re.match(r"https?://", target)]


def inline_code(page):
    return [token.content for token in _inline_tokens(page) if token.type == "code_inline"]


def code_blocks(page, language=None):
    return [token.content for token in parse(page) if token.type == "fence" and language in (None, token.info)]


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    tokens = parse(page)
    headings = [tokens[n + 1] for n, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(child.content for child in heading.children) for heading in headings]
    slugs = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def section(page, heading):
    """Return the text between a heading, given with its `#` signs, and the next heading of any level."""
    _, found, rest = page.read_text().partition(f"\n{heading}\n")
    assert found, f"{page_name(page)} has no heading {heading}"
    return re.split(r"\n#+ ", rest)[0]
