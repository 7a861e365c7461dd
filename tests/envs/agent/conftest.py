"""Fixtures for the agent's tests."""

import pytest

from tests.support.agents import play


@pytest.fixture
def run(services, tmp_path):
    """Return a function that plays scripted replies against the stand-in services, and returns the episodes."""
    return lambda replies, settings=None, **options: play(
        tmp_path, services.settings() | (settings or {}), replies, **options
    )
