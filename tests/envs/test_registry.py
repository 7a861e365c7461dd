"""What planning learns about an environment from its spec, without loading the environment."""

import subprocess
import sys

import pytest

from megarl.config.schema import PLUGIN_SETTINGS, Config
from megarl.envs.registry import BUILT_IN, environment_class, environment_spec


def test_the_config_accepts_exactly_the_registered_environments():
    assert set(PLUGIN_SETTINGS["rollout.environment"]) == set(BUILT_IN)
    assert [environment_class(name).__name__ for name in BUILT_IN] == ["SingleTurn", "Rise", "Agent", "External"]


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("single_turn", (1, 130, None)),
        ("rise", (1, 130, None)),
        ("agent", (5, 700, 16)),
        ("never_loaded.py:Plugin", (None, 700, None)),
    ],
)
def test_each_spec_limits_turns_row_length_and_concurrency(name, limits):
    config = Config()
    config.rollout.environment, config.rollout.max_new_tokens, config.data.max_prompt_tokens = name, 30, 100
    config.agent.max_turns, config.agent.max_context_tokens, config.agent.concurrency = 5, 700, 16
    spec = environment_spec(config)
    assert (spec.max_turns(), spec.max_row_tokens(1000), spec.max_concurrent_episodes()) == limits


def test_specs_import_no_library_that_the_trainer_does_without():
    program = "import sys, megarl.envs.registry; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "megarl.envs.agent.spec" in loaded and not {"aiohttp", "pyarrow", "pydantic", "torch"} & set(loaded)
