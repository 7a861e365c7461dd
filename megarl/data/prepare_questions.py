"""Builds the agent recipes' question files for `megarl data prepare`."""

import json
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from megarl.core.errors import UserError
from megarl.core.files import atomic_write
from megarl.data.fields import is_blank
from megarl.data.numbers import number_text
from megarl.data.prepare import download, refuse_existing
from megarl.data.reading.readers import data_sources, read_records

_ASEARCHER = "hf://inclusionAI/ASearcher-train-data?split=ASearcherBase35k"
_XQUAD = "https://raw.githubusercontent.com/google-deepmind/xquad/master/xquad.en.json"
_QUESTION_FIELDS = ("question", "prompt", "query")
_ANSWER_FIELDS = ("answer", "gt", "golden_answers", "ground_truth", "label")
_OTHER_ANSWER_FIELDS = ("aug_answer",)  # ASearcher's other accepted spellings.
_HELD_OUT_EVERY = 5


def prepare_asearcher(folder: Path, copy: str | None, limit: int | None) -> Iterator[str]:
    """Write up to `limit` ASearcher questions to `train.jsonl`, and yield a summary line. `copy` is a local source."""
    refuse_existing([folder / "train.jsonl"])
    (source,) = data_sources("--source", copy or _ASEARCHER)
    skipped = 0

    def usable() -> Iterator[dict[str, Any]]:
        nonlocal skipped
        for _, record in read_records(source, streaming=True):
            questions, answers = _texts(record, _QUESTION_FIELDS), _texts(record, _ANSWER_FIELDS)
            answers = list(dict.fromkeys([*answers, *_texts(record, _OTHER_ANSWER_FIELDS)]))
            if questions and answers:
                yield {"prompt": questions[0], "metadata": {"answer": answers if len(answers) > 1 else answers[0]}}
            else:
                skipped += 1

    if not (rows := list(islice(usable(), limit))):
        raise UserError(f"{source.given} has no row with both a question and an answer.")
    yield f"{_write(folder / 'train.jsonl', rows)}, {skipped} rows skipped"


def prepare_xquad(folder: Path, copy: str | None, limit: int | None) -> Iterator[str]:
    """Write XQuAD's questions to `train.jsonl` and `test.jsonl`, and yield a summary line for each.

    Each record keeps its passage. The questions on every fifth passage are held out.
    """
    refuse_existing([folder / "train.jsonl", folder / "test.jsonl"])
    with tempfile.TemporaryDirectory() as scratch:
        (source,) = data_sources("--source", copy or download("train", _XQUAD, Path(scratch)))
        rows = [record for _, record in islice(read_records(source), limit)]
    if not rows or not all(isinstance(row.get("context"), str) for row in rows):
        raise UserError(f"{source.given} is not in SQuAD's format.")
    held_out = set(list(dict.fromkeys(row["context"] for row in rows))[::_HELD_OUT_EVERY])
    yield _write(folder / "train.jsonl", [row for row in rows if row["context"] not in held_out])
    yield _write(folder / "test.jsonl", [row for row in rows if row["context"] in held_out])


def _texts(record: dict[str, Any], fields: tuple[str, ...]) -> list[str]:
    """Return the text, or the list of texts, in the first of these fields that has any."""
    for name in fields:
        values = record[name] if isinstance(record.get(name), list) else [record.get(name)]
        scalars = [value for value in values if isinstance(value, str | int | float) and not is_blank(value)]
        if scalars:
            return [value.strip() if isinstance(value, str) else number_text(value) for value in scalars]
    return []


def _write(path: Path, rows: list[dict[str, Any]]) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return f"{path}: {len(rows)} problems"
