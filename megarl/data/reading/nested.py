"""Flattens published JSON documents whose problems are not a plain list of objects."""

from collections.abc import Iterator
from typing import Any


def flatten_document(document: Any) -> Iterator[Any]:
    """Yield the records of a JSON list, or of a document in SQuAD's or Open-Reasoner-Zero's format."""
    if isinstance(document, dict) and isinstance(document.get("data"), list):
        document = document["data"]
    for item in document if isinstance(document, list) else [document]:
        match item:
            case [{"value": question}, {"ground_truth": {"value": answer}}]:  # Open-Reasoner-Zero's pairs.
                yield {"question": question, "answer": answer}
            case {"paragraphs": [*paragraphs]}:
                yield from _squad_questions(item.get("title"), paragraphs)
            case _:
                yield item


def _squad_questions(title: Any, paragraphs: list[Any]) -> Iterator[Any]:
    for paragraph in paragraphs:
        for entry in paragraph.get("qas", []) if isinstance(paragraph, dict) else [paragraph]:
            match entry:
                case {"question": question, "answers": [*answers]} if all(isinstance(a, dict) for a in answers):
                    texts = list(dict.fromkeys(str(answer.get("text")) for answer in answers))
                    yield {"question": question, "answer": texts, "title": title, "context": paragraph.get("context")}
                case _:
                    yield entry
