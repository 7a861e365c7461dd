"""Fixtures for the rewards' tests."""

import textwrap

import pytest


@pytest.fixture
def write(tmp_path):
    """Return a function that writes a reward file and returns its path."""

    def write_file(source, name="reward.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return str(tmp_path / name)

    return write_file
