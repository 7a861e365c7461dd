"""Grades programs with the `code` reward, in this process."""

import shutil

import pytest

from megarl.config.schema import DataConfig, RewardConfig
from megarl.core.records import RewardContext
from megarl.data.problems import ProblemBuilder
from megarl.rewards.code import grading

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
PASSED, FAILED = {"score": 1}, {"score": 0}
ADD = "def add(a, b):\n    return a + b\n"
CHECK = "def check(candidate):\n    assert candidate(20, 22) == 42\n"


def problem(columns):
    return ProblemBuilder("code", DataConfig()).build({"prompt": "Add two numbers."} | columns, "row")


def grade(columns, response, **settings):
    config = RewardConfig(name="code", **{"code_seconds": 60} | settings)
    return grading.grade(config, problem(columns), response, RewardContext())
