"""The tools on a local corpus, and the preparation of the agent recipes' data."""

from tests.support.agents import call, observations
from tests.support.commands import megarl
from tests.support.tiny import read_jsonl, write_jsonl

ANSWER = "<answer>a</answer>"


def test_a_corpus_from_lines_and_from_its_index(run, tmp_path):
    lines = [{"title": "Nile", "text": "It is long. It flows through Cairo."}, {"contents": "Paris", "url": "u://p"}]
    corpus = write_jsonl(tmp_path / "c.jsonl", [*lines, lines[0]])
    assert "2 passages" in megarl("data", "index", corpus, tmp_path / "index")
    replies = [call("search", query=["Cairo?", "the", "zebra"]), call("visit", url=["doc/1", "u://p", "doc/9"]), ANSWER]
    for given in (corpus, tmp_path / "index"):
        found, pages = observations(run(replies, {"tools.corpus": given, "tools.snippet_chars": 25})[0])
        assert "1. Nile (doc/1)\nIt flows through Cairo.\n---" in found and found.count("No results") == 2
        assert "Nile\nIt is long." in pages and "u://p\nParis" in pages and "no page doc/9" in pages


def test_corpora_from_published_question_files(run, sample_data, tmp_path):
    replies = [call("search", query="Scott Derrickson nationality"), call("search", query="Jared Allen sacks"), ANSWER]
    files = f"[{sample_data}/hotpotqa_distractor.json,{sample_data}/xquad_en.json]"
    hotpot, xquad = observations(run(replies, {"tools.corpus": files, "tools.top_k": 2})[0])
    assert "Scott Derrickson (doc/2)" in hotpot and "136" in xquad
    megarl("data", "prepare", "xquad", tmp_path / "x", "--source", sample_data / "xquad_en.json")
    train, test = ([row["context"] for row in read_jsonl(tmp_path / f"x/{name}.jsonl")] for name in ("train", "test"))
    assert len(train) + len(test) == 366 and test and not set(train) & set(test)


def test_preparing_asearcher(tmp_path):
    rows = [
        {"question": "", "query": "a", "gt": ["x", "y"]},
        {"question": "b"},
        {"prompt": "c", "label": 7},
        {"query": "d"},
    ]
    source = write_jsonl(tmp_path / "s.jsonl", rows)
    assert "2 problems, 1 rows skipped" in megarl(
        "data", "prepare", "asearcher", tmp_path, "--source", source, "--limit=2"
    )
    expected = [{"prompt": prompt, "metadata": {"answer": answer}} for prompt, answer in [("a", ["x", "y"]), "c7"]]
    assert read_jsonl(tmp_path / "train.jsonl") == expected
