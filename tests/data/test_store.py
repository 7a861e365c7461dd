"""The store that spills problems to a temporary file."""

from dataclasses import replace

import pytest

from megarl.config.schema import DataConfig
from megarl.core.errors import RunError
from megarl.core.records import Problem
from megarl.data import store
from megarl.data.problems import read_problems
from megarl.data.reading.readers import data_sources
from tests.support.tiny import write_jsonl


def test_stored_problems_come_back_as_they_were(monkeypatch):
    monkeypatch.setattr(store, "MEMORY_BYTES", 2000)
    problems = [Problem(f"q{number}", str(number), "s", {"tests": [number] * number}) for number in range(200)]
    stored = store.ProblemStore()
    for number, problem in enumerate(problems):
        stored.append(problem)
        assert (len(stored), stored[-1], stored[number // 2]) == (number + 1, problem, problems[number // 2])
    assert list(stored) == problems and stored[5:150:7] == problems[5:150:7]
    assert replace(stored[0], answer="x") == Problem("q0", "x", "s", {"tests": []})
    with pytest.raises(IndexError):
        stored[200]


def test_a_temporary_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    (source,) = data_sources("", str(write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "2 + 2", "answer": 4}] * 100)))
    monkeypatch.setattr(store, "MEMORY_BYTES", 100)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(RunError, match=r"Cannot write .*gone.*TMPDIR"):
        read_problems(source, DataConfig(), needs_answer=True)
