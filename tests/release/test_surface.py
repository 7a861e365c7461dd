"""Every config key, command, flag, script, metric name and public Python name of a release still works."""

import re

from tests.release.surface import (
    REQUIRED,
    ROOT,
    describe_api,
    describe_commands,
    documented_metrics,
    flatten,
    load_recipe,
    load_settings,
)

# Defaults that were changed on purpose, as (then, now). The old values are still accepted.
CHANGED_DEFAULTS = {
    "fp8.format": ("e4m3", "auto"),  # Still e4m3, except with delayed scaling, where e4m3 clipped gradients.
    "train.head_chunk": (512, "auto"),  # It decides memory and speed, and not the result.
    "train.max_tokens": (8192, "auto"),  # The same.
}
# tools/benchmark.py runs these, and is the command that users know.
MOVED_SCRIPTS = {
    "tools/benchmark_tools.py": "tools/benchmarks/tool_calls.py",
    **{f"tools/{name}.py": f"tools/benchmarks/{name}.py" for name in ("figures", "measure", "trl_steps")},
    **{
        f"tools/benchmark_{name}.py": f"tools/benchmarks/{name}.py"
        for name in ("asynchrony", "convert", "packing", "quickstart", "reading", "step", "trainer")
    },
}


def assert_has_values(config, expected, label):
    actual = flatten(config)
    assert {key: actual.get(key, "no such key") for key in expected} == expected, label


def present_defaults(surface):
    defaults = dict(surface["config"]["defaults"])
    return defaults | {key: now for key, (then, now) in CHANGED_DEFAULTS.items() if defaults[key] == then}


def test_every_key_keeps_its_default_under_every_method(surface):
    for method, changes in surface["config"]["methods"].items():
        config = load_settings(REQUIRED | {"algorithm.name": method})
        assert_has_values(config, present_defaults(surface) | changes, method)


def test_every_key_accepts_the_values_that_it_accepted(surface):
    accepted = surface["config"]["accepted"]
    assert {key for settings in accepted for key in settings} == surface["config"]["defaults"].keys()
    for settings in accepted:
        # A null run.dir is replaced by the default folder.
        expected = settings | {"run.dir": settings.get("run.dir") or surface["config"]["defaults"]["run.dir"]}
        assert_has_values(load_settings(settings), expected, settings)


def test_every_recipe_keeps_its_name_and_its_values(surface):
    for recipe, changes in surface["config"]["recipes"].items():
        assert_has_values(load_recipe(recipe), present_defaults(surface) | changes, recipe)


def test_verl_keys_still_work_as_overrides(surface):
    config = surface["config"]
    for alias, key in config["verl_aliases"].items():
        if key == "algorithm.objective":  # verl's key is a switch.
            assert load_settings(REQUIRED | {alias: True}).algorithm.objective == "acpo"
        else:
            default = config["defaults"][key]
            settings = next(settings for settings in config["accepted"] if settings.get(key, default) != default)
            renamed = {alias if name == key else name: value for name, value in settings.items()}
            assert_has_values(load_settings(renamed), {key: settings[key]}, alias)


def assert_accepts_as_before(now, then, label):
    assert set(then["choices"]) <= set(now["choices"]) or not now["choices"], label
    assert now["required"] <= then["required"] and now["takes_many"] >= then["takes_many"], label
    assert (now["default"], now.get("is_flag")) == (then["default"], then.get("is_flag")), label


def test_every_command_keeps_its_arguments_and_flags(surface):
    commands = describe_commands()
    assert surface["commands"].keys() <= commands.keys()
    for name, then in surface["commands"].items():
        now, count = commands[name], len(then["arguments"])
        assert then["options"].keys() <= now["options"].keys(), name
        for flag, option in then["options"].items():
            assert_accepts_as_before(now["options"][flag], option, f"{name} {flag}")
        for argument_now, argument_then in zip(now["arguments"][:count], then["arguments"], strict=True):
            assert_accepts_as_before(argument_now, argument_then, name)
        added = [*now["arguments"][count:], *(o for flag, o in now["options"].items() if flag not in then["options"])]
        assert not any(parameter["required"] for parameter in added), name


def test_every_script_and_make_target_is_still_there(surface):
    assert [name for name in surface["scripts"] if not (ROOT / MOVED_SCRIPTS.get(name, name)).exists()] == []
    assert set(surface["make_targets"]) <= set(re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text()))


def test_every_metric_keeps_its_name(surface):
    """The reference is generated from the list that `checkpoint.best_metric` is checked against."""
    assert set(surface["metrics"]) - set(documented_metrics()) == set()


def assert_callable_as_before(now, then, label):
    """Parameters keep their names, order and defaults. New ones come last, and are optional."""
    kept = [new if "=" in old else new.partition("=")[0] for new, old in zip(now, then, strict=False)]
    assert kept == then, label
    assert all("=" in parameter or parameter.startswith("*") for parameter in now[len(then) :]), label


def test_the_python_api_keeps_its_names_signatures_and_members(surface):
    api = describe_api()
    assert surface["api"].keys() <= api.keys()
    for name, then in surface["api"].items():
        now = api[name]
        assert set(then["bases"]) <= set(now["bases"]), name
        if name == "AlgorithmConfig":  # It is built by keyword, so a new key may stand among the old ones.
            assert set(then["parameters"]) <= set(now["parameters"])
        else:
            assert_callable_as_before(now["parameters"], then["parameters"], name)
        assert then["members"].keys() <= now["members"].keys(), name
        for member, described in then["members"].items():
            present, label = now["members"][member], f"{name}.{member}"
            assert present["kind"] == described["kind"], label
            assert "value" not in described or present.get("value") == described["value"], label
            assert_callable_as_before(present.get("parameters", []), described.get("parameters", []), label)
