"""The data of the RISE experiment keeps its test problems apart, and its warm start does not teach the ratings."""

import re
from collections import Counter

from tests.support.tiny import read_jsonl
from tools.write_differences import FOLDER, files


def shipped(split):
    return read_jsonl(FOLDER / f"differences_{split}.jsonl")


def test_the_shipped_files_are_what_the_tool_writes():
    assert {path.name: read_jsonl(path) for path in FOLDER.glob("differences_*")} == files()


def test_no_problem_is_in_two_splits_and_the_warm_start_has_only_training_problems():
    train, dev, test = ({record["prompt"] for record in shipped(split)} for split in ("train", "dev", "test"))
    assert (len(train), len(dev), len(test), len(train | dev | test)) == (400, 100, 300, 800)
    assert {re.match(r"Q: (.+) =", record["prompt"])[1] for record in shipped("warm_start")} <= train


def test_the_warm_start_rates_right_and_wrong_answers_alike():
    kinds = Counter()
    for record in shipped("warm_start"):
        if claim := re.fullmatch(r"Q: (\d+) - (\d+) = (-?\d+)\?", record["prompt"]):
            start, subtracted, claimed = map(int, claim.groups())
            kinds[start - subtracted == claimed, record["response"][-2]] += 1
    assert kinds == {(right, rating): 16 for right in (True, False) for rating in "01"}
