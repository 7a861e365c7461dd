"""The table of built-in methods, and what objectives and estimators declare that they need."""

import pytest

from megarl import AlgorithmConfig, Needs, Objective, UserError, load_config
from megarl.algorithms.methods import make_critic_estimator, make_estimator, make_objective
from megarl.config.methods import ADVANTAGES, METHODS, OBJECTIVES


def configured(*overrides):
    return load_config("quickstart", overrides)


def plugin(tmp_path, body):
    (tmp_path / "mine.py").write_text(f"from megarl import Needs, Objective\nclass Mine(Objective):\n    {body}\n")
    return f"{tmp_path}/mine.py:Mine"


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_built_in_objective_declares_its_needs_in_its_entry_alone(name):
    objective = make_objective(AlgorithmConfig(objective=name))
    assert (objective.needs, objective.passes) == (OBJECTIVES[name].needs, OBJECTIVES[name].passes)
    assert (type(objective).needs, type(objective).passes) == (Objective.needs, Objective.passes)


@pytest.mark.parametrize("name", ADVANTAGES)
def test_a_built_in_estimator_loads(name):
    config = AlgorithmConfig(advantage=name)
    assert callable(make_critic_estimator(config) if config.has_critic else make_estimator(config))


@pytest.mark.parametrize("name", METHODS)
def test_a_method_selects_the_objective_of_its_name(name):
    algorithm = configured(f"algorithm.name={name}", *["teacher.path=t"] * (name == "distill")).algorithm
    assert algorithm.objective == (name if name in OBJECTIVES else "clipped")


@pytest.mark.parametrize(
    ("overrides", "needs"),
    [
        ("", Needs()),
        ("algorithm.entropy_coef=0.1", Needs(entropy_gradient=True, all_rows=True)),
        ("algorithm.kl_coef=0.1", Needs(reference=True, all_rows=True)),
        ("algorithm.name=ppo", Needs(critic=True, all_rows=True)),
        ("algorithm.name=ppo algorithm.kl_reward=0.1", Needs(critic=True, reference=True, all_rows=True)),
    ],
)
def test_loss_settings_add_to_the_needs(overrides, needs):
    assert configured(*overrides.split()).needs() == needs


def test_a_plug_in_declares_its_needs_and_a_correction_still_gets_old_log_probs(tmp_path):
    objective = "algorithm.objective=" + plugin(tmp_path, 'needs = Needs(old_logprobs=False, fields=("teacher",))')
    config = configured(objective)
    declared = make_objective(config.algorithm).needs
    assert config.needs(declared) == Needs(old_logprobs=False, fields=("teacher",))
    assert configured(objective, "algorithm.correction=token_mask").needs(declared).old_logprobs


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("needs = Needs(critic=True)", "needs a critic"),
        ("needs = Needs(reference=True)", "needs a reference policy"),
        ('needs = Needs(fields="values")', "megarl.Needs, such as"),
        ('needs = ["values"]', "megarl.Needs, such as"),
    ],
)
def test_a_need_that_cannot_be_met_is_refused(body, message, tmp_path):
    with pytest.raises(UserError, match=message):
        make_objective(AlgorithmConfig(objective=plugin(tmp_path, body)))
