"""Folders, globs, and the names of sources."""

import pytest

from megarl.config.schema import DataConfig
from megarl.core.errors import UserError
from megarl.data.problems import read_problems
from megarl.data.reading.readers import data_sources
from tests.support.tiny import write_jsonl


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Write files whose one prompt is their own path, in the working folder."""
    monkeypatch.chdir(tmp_path)

    def make(*names):
        for name in names:
            write_jsonl(tmp_path / name, [{"prompt": name, "answer": 1}])

    return make


@pytest.mark.parametrize(
    ("given", "name", "count"),
    [("sums", "sums", 3), ("sums/", "sums", 3), ("sums/part-*.jsonl", "part", 2), ("sums/**/part-?.jsonl", "sums", 3)],
)
def test_a_folder_or_a_glob_is_one_source_in_sorted_order(given, name, count, make):
    shards = ["sums/part-0.jsonl", "sums/part-1.jsonl", "sums/z/part-0.jsonl"]
    make(*reversed(shards), "sums/README.md", "sums/dataset_info.json", "sums/.cache/a.jsonl", "sums/_SUCCESS")
    (source,) = data_sources("data.train", given)
    problems = read_problems(source, DataConfig(), needs_answer=True).problems
    assert [(problem.prompt, problem.source) for problem in problems] == [(shard, name) for shard in shards[:count]]


def test_a_file_with_brackets_in_its_name_is_no_glob(make):
    make("a[1].jsonl", "a1.jsonl")
    assert [file.name for file in data_sources("", "a[1].jsonl")[0].files] == ["a[1].jsonl"]


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        (["d/train.jsonl", "d/test.jsonl"], "d", "several splits, such as test.jsonl and train.jsonl"),
        (["d/train/0.jsonl", "d/val/0.jsonl"], "d", "several splits"),
        (["d/a.jsonl", "d/a.csv"], "d", "several formats: .csv, .jsonl"),
        (["d/notes.txt"], "d", "d holds no file ending in"),
        (["d/a.jsonl"], "d/*.parquet", "matches no file"),
    ],
)
def test_a_folder_that_is_not_one_data_set_is_refused(files, given, message, make):
    make(*files)
    with pytest.raises(UserError, match=f"data.train: .*{message}"):
        data_sources("data.train", given)


@pytest.mark.parametrize(
    "names",
    [
        {"gsm8k/test.jsonl": "gsm8k/test", "math/test.jsonl": "math/test", "math/aime.jsonl": "aime"},
        {"a/data/test.jsonl": "a/data/test", "b/data/test.jsonl.gz": "b/data/test"},
        {"a/test.jsonl": "a/test.jsonl", "a/test.json": "a/test.json"},
        {"a/test.jsonl": "test", "./a/test.jsonl": "test"},
        {"hf://o/sums?split=a": "o/sums/a", "hf://o/sums?config=c&split=b": "o/sums/c/b", "hf://o/x?split=a": "o/x"},
    ],
)
def test_only_sources_that_would_share_a_name_get_longer_ones(names, make):
    make(*(given for given in names if not given.startswith("hf://")))
    assert {source.given: source.name for source in data_sources("", list(names))} == names
