"""The local backend: a corpus of passages with a BM25 index, which stands in for the web."""

import asyncio
import json
import re
import shutil
from pathlib import Path

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN

from megarl.config.schema import ToolsConfig
from megarl.core.errors import ToolError, UserError
from megarl.core.files import partial_path, publish, read_json_object, user_path, write_json
from megarl.data.passages import Passage, read_passages
from megarl.data.reading.readers import data_sources

FORMAT_VERSION = 1
_MANIFEST, _PASSAGES = "megarl-index.json", "passages.jsonl"
_STOPWORDS = frozenset(STOPWORDS_EN)


class Corpus:
    """Searches passages in memory. Passages with the same URL make up one page."""

    def __init__(self, config: ToolsConfig) -> None:
        self._config = config
        if isinstance(config.corpus, str) and (user_path(config.corpus) / _MANIFEST).exists():
            self._passages, self._index = _load(user_path(config.corpus))
        else:
            self._passages = read_passages(data_sources("tools.corpus", config.corpus))
            self._index = _build(self._passages)
        self._pages: dict[str, list[str]] = {}
        for passage in self._passages:
            self._pages.setdefault(passage.url, [passage.title]).append(passage.text)

    async def search(self, query: str) -> list[Passage]:
        return await asyncio.to_thread(self._rank, _terms(query))

    async def read(self, url: str) -> str:
        if url not in self._pages:
            raise ToolError(f"There is no page {url}. Use an address from a search.")
        return "\n".join(self._pages[url]).strip()

    async def check(self) -> None:
        """Do nothing, since the constructor has already read the corpus."""

    async def close(self) -> None:
        """Do nothing, since a corpus has no connections."""

    def _rank(self, terms: list[str]) -> list[Passage]:
        scores = self._index.get_scores(terms) if terms else np.zeros(0)
        matches = np.flatnonzero(scores > 0)
        best = [self._passages[n] for n in matches[np.argsort(-scores[matches], kind="stable")[: self._config.top_k]]]
        return [passage._replace(text=_snippet(passage.text, terms, self._config.snippet_chars)) for passage in best]


def write_index(files: list[str], folder: Path) -> int:
    """Index the passages in `files`, save the index in a new folder, and return the number of passages."""
    if folder.exists():
        raise UserError(f"{folder} already exists. Remove it, or choose another folder.")
    passages, partial = read_passages(data_sources("FILE", files)), partial_path(folder)
    try:
        _build(passages).save(str(partial), show_progress=False)
        with (partial / _PASSAGES).open("w") as file:
            file.writelines(json.dumps(passage._asdict()) + "\n" for passage in passages)
        write_json(partial / _MANIFEST, {"format_version": FORMAT_VERSION})
        publish(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return len(passages)


def _load(folder: Path) -> tuple[list[Passage], bm25s.BM25]:
    if (version := read_json_object(folder / _MANIFEST).get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}; this megarl reads {FORMAT_VERSION}. Upgrade megarl.")
    try:
        with (folder / _PASSAGES).open() as file:
            return [Passage(**json.loads(line)) for line in file], bm25s.BM25.load(str(folder), mmap=True)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"tools.corpus: {folder} is damaged ({error}). Build it again.") from error


def _build(passages: list[Passage]) -> bm25s.BM25:
    index = bm25s.BM25()
    index.index([_terms(f"{passage.title} {passage.text}") for passage in passages], show_progress=False)
    return index


def _terms(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text.casefold()) if word not in _STOPWORDS]


def _snippet(text: str, terms: list[str], length: int) -> str:
    """Return up to `length` characters, starting at the sentence that has the most query terms."""
    if len(text) <= length:
        return text
    sentences = re.split(r"(?<=[.!?])\s+", text)
    best = max(range(len(sentences)), key=lambda n: len(set(terms).intersection(_terms(sentences[n]))))
    return " ".join(sentences[best:])[:length]
