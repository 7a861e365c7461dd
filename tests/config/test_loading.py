"""Loading configs."""

import re

import pytest
import yaml

from megarl import UserError, load_config
from megarl.config.aliases import ALIASES
from megarl.config.load import load_reward_config
from megarl.config.show import to_yaml
from megarl.config.values import SETTINGS
from tests.support.commands import megarl

MINIMAL = "model: {path: m}\ndata: {train: t.jsonl}\n"


@pytest.fixture
def conf(tmp_path):
    (tmp_path / "mine.yaml").write_text(MINIMAL)
    return tmp_path / "mine.yaml"


def test_the_fixed_keys_have_their_defaults(conf):
    printed = yaml.safe_load(megarl("train", conf, "--dry-run"))
    fixed = {
        "algorithm": {
            "name": "grpo",
            "std": "sample",
            "clip_low": 0.2,
            "clip_high": 0.2,
            "dual_clip": None,
            "kl_coef": 0,
        },
        "rollout": {"engine": "auto", "prompts": 8, "samples": 8, "max_new_tokens": 512, "ignore_eos": False}
        | {"deterministic": "auto", "max_staleness": 0, "replay": None},
        "reward": {"path": None},
        "train": {"minibatch_rows": None, "max_tokens": "auto", "share_prefixes": True},
        "optim": {"lr": 1e-6, "weight_decay": 0.01},
        "parallel": {"tp": 1, "pp": 1, "cp": 1, "ep": 1},
        "cluster": {"nodes": 1, "gpus_per_node": "auto", "colocate": True},
        "run": {"dir": "runs/mine", "seed": 0, "save_minutes": 30, "save_rollouts": False},
    }
    assert {section: {key: printed[section][key] for key in keys} for section, keys in fixed.items()} == fixed


def test_extends_environment_and_overrides_apply_in_order(tmp_path, monkeypatch):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/root.yaml").write_text(MINIMAL + "optim: {lr: 1, eps: 1, beta1: 0.1}")
    (tmp_path / "bases/middle.yaml").write_text("extends: root.yaml\noptim: {lr: 2, eps: 2}\neval:")
    (tmp_path / "top.yaml").write_text(
        "extends: [bases/middle.yaml]\noptim: {lr: 3}\nrollout:\n  prompts: ${oc.env:P}\n  samples: ${oc.env:UNSET,5}\n"
        "  deterministic: ${oc.env:D}\nrun:\n  dir: runs/seed-${run.seed}"
    )
    monkeypatch.setenv("P", "32")
    monkeypatch.setenv("D", "False")
    config = load_config(tmp_path / "top.yaml", ["optim.lr=4e-6", "run.seed=7"])
    assert (config.optim.lr, config.optim.eps, config.optim.beta1) == (4e-6, 2, 0.1)
    assert (config.rollout.prompts, config.rollout.samples, config.rollout.deterministic) == (32, 5, False)
    assert config.run.dir == "runs/seed-7"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("data.template", "Q: {prompt}", "Q: {prompt}"),
        ("data.template", "{prompt} \\boxed{}", "{prompt} \\boxed{}"),
        ("data.template", '"{prompt}\\nA:"', "{prompt}\nA:"),
        ("run.dir", "007", "007"),
        ("data.eval", "[a.jsonl,b.jsonl]", ["a.jsonl", "b.jsonl"]),
        ("data.eval", "null", None),
        ("rollout.server_args", "{page_size: 2}", {"page_size": 2}),
    ],
)
def test_override_values(key, text, value, conf):
    section, name = key.split(".")
    assert getattr(getattr(load_config(conf, [f"{key}={text}"]), section), name) == value


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [("rise.template", "2", 2), ("data.system", "null", None), ("run.steps", "1e3", 1000), ("optim.lr", "1", 1.0)],
)
def test_text_from_an_environment_variable_takes_the_settings_type(key, text, value, conf, monkeypatch):
    monkeypatch.setenv("GIVEN", text)
    section, name = key.split(".")
    loaded = getattr(getattr(load_config(conf, [key + "=${oc.env:GIVEN}"]), section), name)
    assert (loaded, type(loaded)) == (value, type(value))


def test_the_printed_config_loads_as_itself_but_for_secrets(conf):
    config = load_config(conf, ["reward.path=r.py", "reward.kwargs.max_tokens=3", "data.template=a\n{prompt}: b"])
    conf.write_text(to_yaml(config))
    assert load_config(conf) == config
    secret = to_yaml(
        load_config(conf, ["reward.kwargs.judge.api_key=hunter2", "reward.kwargs.more=[{accessToken: hunter2}]"])
    )
    assert "hunter2" not in secret and "max_tokens: 3" in secret


@pytest.mark.parametrize("text", ["${x}^2$", r"costs \${x}", r"a \\ b \\${", "$${run.seed}$$ \n\\boxed{${a:${b}}}"])
def test_a_printed_config_keeps_text_that_looks_like_a_reference(text, conf):
    config = load_config(conf, ["reward.path=r.py"])
    config.data.template, config.rollout.stop, config.reward.kwargs = f"{{prompt}} {text}", [text], {"a": {"b": [text]}}
    conf.write_text(to_yaml(config))
    assert load_config(conf) == config


@pytest.mark.parametrize("override", ["reward.function=f", "reward.kwargs.scale=2"])
def test_grading_refuses_a_reward_files_settings_without_the_file(override, conf):
    with pytest.raises(UserError, match=r"Set reward\.path"):
        load_reward_config([override])
    with pytest.raises(UserError, match=r"Set reward\.path"):
        load_config(conf, [override])
    assert load_reward_config([override, "reward.path=r.py"]).path == "r.py"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.sampels=2", "Unknown key rollout.sampels. Did you mean rollout.samples"),
        ("train.lr=1", "Did you mean optim.lr"),
        ("lr=1", "Did you mean optim.lr"),
        ("optim.lr.x=1", "Unknown key optim.lr.x"),
        ("optim=1", "optim is a section"),
        ("optim.lr", "key=value"),
        ("optim.lr=fast", "optim.lr must be a number, not 'fast'"),
        ("optim.lr=.nan", "optim.lr must be a number"),
        ("optim.lr=[1", "optim.lr"),
        ("optim.lr={a: 1}", "optim.lr"),
        ("rollout.samples=0", "rollout.samples must be at least 1"),
        ("rollout.samples=2.5", "rollout.samples must be a whole number"),
        ("rollout.samples=true", "rollout.samples must be a whole number"),
        ("rollout.temperature=0", "rollout.temperature must be above 0"),
        ("rollout.engine=sglnag", "rollout.engine must be auto, sglang or local.*Did you mean sglang"),
        ("rollout.deterministic=2", "true, false or auto"),
        ("reward.kwargs=[1]", "reward.kwargs"),
        ("fp8.rollout_skip=[mlp]", "needs fp8.rollout=true"),
        ("reward.name=judge", "needs JUDGE_URL"),
        ("data.template=no place", "must contain {prompt}"),
        ("data.train=null", "data.train is required"),
        ("model.path=", "model.path is required"),
        ("model.path=${oc.env:MEGARL_UNSET}", "model.path.*MEGARL_UNSET"),
    ],
)
def test_wrong_overrides(override, message, conf):
    with pytest.raises(UserError, match=message):
        load_config(conf, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rolout: {samples: 2}", "mine.yaml: Unknown key rolout.samples. Did you mean rollout.samples"),
        ("rollout: 3", "rollout is a section"),
        ("optim.lr: 3", "optim.lr.*nested"),
        ("- a", "not a list"),
        ("a: [", "cannot be read as YAML"),
        ("optim: {lr: 1}\noptim: {lr: 2}", "duplicate key"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: mind.yaml", "mind.yaml does not exist. Did you mean .*mine.yaml"),
    ],
)
def test_wrong_files(text, message, conf):
    conf.write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(conf)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (r"'Solve {prompt}. Put the answer in $\boxed{}$, such as ${x}^2$.'", r"data.template: .*write `\\\$\{`"),
        (r"'{prompt} ${\frac{1}{2}}$'", r"data.template: .*write `\\\$\{`"),
        (r'"{prompt}\nPut the answer in \boxed{}."', r"line 4: .*\\boxed into a backspace.*single quotes"),
        (r'"{prompt} as \frac{a}{b}"', r"\\frac into a control character"),
        (r'"{prompt} 2 \times 3"', r"\\times into a control character"),
        (r'"{prompt} \sqrt{2}"', "line 4: in double quotes, a backslash starts an escape.*single quotes"),
        ("{prompt}", "starts with a brace in single quotes"),
    ],
)
def test_text_that_yaml_would_change_is_refused_with_the_fix(template, message, conf):
    conf.write_text(f"model: {{path: m}}\ndata:\n  train: t.jsonl\n  template: {template}\n")
    with pytest.raises(UserError, match=message):
        load_config(conf)


@pytest.mark.parametrize(
    ("written", "template"),
    [
        (r"'{prompt} \boxed{} \${x}^2$'", r"{prompt} \boxed{} ${x}^2$"),
        (r'"{prompt}\nnote\tthe \\boxed{} \\${x}"', "{prompt}\nnote\tthe \\boxed{} ${x}"),
        ('|-\n    {prompt} "\\boxed{}"', '{prompt} "\\boxed{}"'),
        ('"Solve {question}"', "Solve {question}"),
    ],
)
def test_each_fix_gives_the_text(written, template, conf):
    conf.write_text(f"model: {{path: m}}\ndata:\n  train: t.jsonl\n  template: {written}\n")
    assert load_config(conf).data.template == template


def test_an_override_in_double_quotes_is_checked_too(conf):
    with pytest.raises(UserError, match=r"data\.system: .*backspace"):
        load_config(conf, [r'data.system="Use \boxed{}."'])
    assert load_config(conf, [r'data.system=Use "\boxed{}".']).data.system == r'Use "\boxed{}".'


def test_a_config_is_read_in_the_encodings_of_data_files(conf):
    text = MINIMAL.replace("}\n", "}\r\n") + "run: {dir: café}"
    for encoding in ("utf-8-sig", "utf-16"):
        conf.write_bytes(text.encode(encoding))
        assert load_config(conf).run.dir == "café"
    conf.write_bytes(text.encode("cp1252"))
    with pytest.raises(UserError, match="Save the file as UTF-8"):
        load_config(conf)


def test_the_papers_own_keys_work_as_overrides(conf):
    overrides = ["+trainer.online_critique=False", "data.critique_batch_size=4", "+trainer.critique_prompt_idx=2"]
    overrides += ["custom_reward_function.path=r.py", "+custom_reward_function.reward_kwargs.scale=2"]
    overrides += ["reward_model.ver_reward_func_path=v.py", "actor_rollout_ref.actor.variance_alpha=1.5"]
    config = load_config(conf, [*overrides, "actor_rollout_ref.actor.use_variance_adaptive_clip=True"])
    assert (config.rise.critique, config.rise.critiques, config.rise.template) == (False, 4, 2)
    assert (config.reward.path, config.reward.kwargs, config.rise.reward_path) == ("r.py", {"scale": 2}, "v.py")
    assert (config.algorithm.objective, config.algorithm.acpo_alpha) == ("acpo", 1.5)


def test_other_keys_of_verl_name_ours(conf):
    with pytest.raises(UserError, match=r"verl's key\. Use rollout\.samples\. `megarl from-verl`"):
        load_config(conf, ["actor_rollout_ref.rollout.n=4"])
    with pytest.raises(UserError, match=r"has no counterpart.*`megarl from-verl`"):
        load_config(conf, ["actor_rollout_ref.actor.fsdp_config.param_offload=true"])
    assert set(ALIASES.values()) <= SETTINGS.keys() and not SETTINGS.keys() & ALIASES.keys()


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("reward.path=mine.py:score", "Set reward.path=mine.py and reward.function=score."),
        ("reward.path=my.rewards:score", "Set reward.path=my.rewards and reward.function=score."),
        ("algorithm.objective=mine.py", "as in mine.py:NAME."),
    ],
)
def test_a_plug_in_named_in_the_wrong_form_is_told_the_right_one(conf, override, advice):
    with pytest.raises(UserError, match=re.escape(advice)):
        load_config(conf, [override])
