"""The one command for a bare GPU machine."""

import json
import shutil

import pytest
import torch

from tests.support.commands import ROOT, megarl

TESTS = """
import os, time

def test_fails():
    assert 1 == 2

def test_passes(record_property):
    record_property("figure", 7)

def test_hangs():
    time.sleep(9999)
"""
BENCHMARK = """print('{"variant": "only", "seconds": [1.5]}')"""


def check(root, folder, *arguments, status):
    megarl(f"--out={folder}/report.json", *arguments, program=[root / "tools/check_gpu.py"], status=status)
    return json.loads((folder / "report.json").read_text())


def test_it_goes_on_past_a_failure_and_a_hang(tmp_path):
    for name in ("tools/check_gpu.py", "tests/__init__.py", "tests/support/result_lines.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    for name, text in {"tests/gpu/test_trainer.py": TESTS, "tools/benchmarks/trainer.py": BENCHMARK}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    report = check(tmp_path, tmp_path, "--cpu", "--minutes=0.6", status=1)
    fails, hangs, passes = report["tests"]
    assert "assert 1 == 2" in fails["message"] and hangs["outcome"] == "unfinished"
    assert (passes["outcome"], passes["figure"]) == ("passed", 7)
    assert report["benchmark"] == [{"variant": "only", "seconds": [1.5]}] and not report["passed"]
    assert "ran out of time" in report["problems"][0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_it_never_takes_the_cpu_unasked(tmp_path):
    report = check(ROOT, tmp_path, status=1)
    assert "sees no GPU" in report["problems"][0] and not report["tests"]


def test_the_trainer_imports_nothing_that_a_bare_machine_lacks():
    absent = "aiohttp aiolimiter bm25s datasets math_verify matplotlib psutil pyarrow pydantic ray sglang"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))"
    program += "; import tests.support.preload, tests.gpu.test_trainer, tools.benchmarks.trainer"
    megarl(program=("-c", program))
