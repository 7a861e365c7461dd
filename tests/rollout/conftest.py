"""Fixtures of the rollout tests."""

import shutil

import pytest

from tests.rollout.cases import CASES


@pytest.fixture
def case(tmp_path):
    """Copy a case, since a test may change it."""
    return lambda name: shutil.copytree(CASES / name, tmp_path / name)
