import pytest

from tests.support.ranks import make_config


@pytest.fixture
def configure(tmp_path):
    """Return a function that makes a config from overrides such as "parallel.tp=2 fp8.rollout=true"."""

    def make(overrides=""):
        settings = dict(pair.split("=") for pair in overrides.split())
        return make_config(tmp_path, {"model.path": "m", "data.train": "d"} | settings)

    return make
