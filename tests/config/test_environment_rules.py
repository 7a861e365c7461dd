"""`load_config` applies the rules of the built-in environments."""

import pytest

from megarl import UserError, load_config

RISE = "rollout.environment=rise"
TOO_MANY_CRITIQUES = "rise.critiques=100000"
DYNAMIC = "rollout.dynamic_rounds=2"


def load(*overrides):
    return load_config("quickstart", ["run.steps=2", "run.epochs=null", *overrides])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([RISE, TOO_MANY_CRITIQUES], "rise.critiques can be at most"),
        ([RISE, DYNAMIC], "excludes RISE"),
        (["rise.template=Rate it."], "rise.template must be"),
        (["rise.ratings=[[1.0]]"], "rise.ratings must be"),
    ],
)
def test_a_config_that_breaks_a_rule_of_rise_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load(*overrides)


@pytest.mark.parametrize("overrides", [[], [RISE, "rollout.replay=saved", "data.eval=null"]], ids=["other", "replay"])
def test_rise_does_not_limit_a_run_that_plays_none_of_its_episodes(overrides):
    load(TOO_MANY_CRITIQUES, DYNAMIC, *overrides)
