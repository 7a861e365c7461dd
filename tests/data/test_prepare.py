"""`megarl data prepare`, from local copies of its sources."""

import json

import pyarrow
import pyarrow.parquet

from megarl.data.prepare_questions import prepare_asearcher
from tests.support.commands import megarl
from tests.support.tiny import write_jsonl


def test_preparing_reports_test_problems_that_are_trained_on(tmp_path):
    train = write_jsonl(tmp_path / "a.jsonl", [{"question": q, "final_answer": 1} for q in ("Find $x+1$.", "Other")])
    test = write_jsonl(tmp_path / "b.jsonl", [{"problem": q, "answer": 2} for q in ("New", "find \\(x + 1\\).", "")])
    command = [
        "data",
        "prepare",
        "rise-math",
        tmp_path / "out",
        "--source",
        f"train={train}",
        "--source",
        f"test={test}",
    ]
    assert "2 problems, 1 rows skipped, 1 also in the training set (index [1])" in megarl(*command)
    row = pyarrow.parquet.read_table(tmp_path / "out/test.parquet").to_pylist()[0]
    assert [message["role"] for message in row["prompt"]] == ["system", "user"] and row["prompt"][1]["content"] == "New"
    assert row["reward_model"] == {"style": "rule", "ground_truth": "2"} and row["extra_info"]["split"] == "test"
    assert "already exists" in megarl(*command, status=2)


def test_preparing_acpos_files_from_published_samples(sample_data, tmp_path):
    copies = {"train": "orz_train.json", "test1": "math500_orz.json", "test2": "aime24.jsonl"}
    copies |= {"test_amc": "amc23.jsonl", "test_minerva": "olympiad_bench", "test_aime2025": "aime25.jsonl"}
    megarl(
        "data", "prepare", "acpo", tmp_path, *(f"--source={name}={sample_data / file}" for name, file in copies.items())
    )
    rows = pyarrow.parquet.read_table(tmp_path / "train.parquet").to_pylist()
    assert len(rows) == 300 and rows[0]["prompt"].endswith("Determine $n$.\nAssistant: <think>")
    assert (rows[0]["data_source"], rows[0]["reward_model"]["ground_truth"]) == ("open_reasoner_zero", "n = 4")
    assert sorted(path.stem for path in tmp_path.iterdir()) == sorted(copies)


def test_asearchers_other_accepted_answers_are_kept(tmp_path):
    rows = [
        {"question": "q", "answer": ["USA", "US"], "aug_answer": ["US", "America"]},
        {"question": "r", "answer": [7]},
    ]
    list(prepare_asearcher(tmp_path, str(write_jsonl(tmp_path / "copy.jsonl", rows)), None))
    written = map(json.loads, (tmp_path / "train.jsonl").read_text().splitlines())
    assert [row["metadata"]["answer"] for row in written] == [["USA", "US", "America"], "7"]
