"""Reads the passages for the agent's search from a corpus file, or from a question file that includes them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from megarl.core.errors import UserError
from megarl.data.reading.readers import Source, read_records


class Passage(NamedTuple):
    """A passage is one searchable document, or one search result."""

    title: str
    url: str
    text: str


def read_passages(sources: list[Source]) -> list[Passage]:
    """Return the sources' distinct passages. One without a URL gets `doc/N` as its URL."""
    found = dict.fromkeys(p for source in sources for place, row in read_records(source) for p in _passages(place, row))
    passages = [passage for passage in found if passage.text.strip()]
    if not passages:
        raise UserError(f"{', '.join(source.given for source in sources)} holds no passages.")
    return [passage._replace(url=passage.url or f"doc/{number}") for number, passage in enumerate(passages, 1)]


def _passages(place: str, record: dict[str, Any]) -> Iterator[Passage]:
    match record:
        case {"context": {"title": [*titles], "sentences": [*texts]}} if len(titles) == len(texts):  # HotpotQA.
            pairs = list(zip(titles, texts, strict=True))
        case {"context": [*pairs]} if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            pass  # HotpotQA's original files already hold [title, sentences] pairs.
        case {"text": str(text)} | {"contents": str(text)} | {"context": str(text)} | {"passage": str(text)}:
            yield Passage(str(record.get("title") or "").replace("_", " "), str(record.get("url") or ""), text)
            return
        case _:
            raise UserError(f"{place} has no passage. It needs a `text`; its fields are {', '.join(record) or 'none'}.")
    yield from (Passage(str(title), "", "".join(map(str, sentences))) for title, sentences in pairs)
