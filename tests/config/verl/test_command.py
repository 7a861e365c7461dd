"""`megarl from-verl` reads a command as people paste it, and what it prints trains."""

import shlex

import pyarrow
import pytest
import yaml
from pyarrow import parquet

from megarl.cli.main import main
from megarl.config.verl.translate import translate
from tests.config.verl.commands import GRPO, assert_sets, problems, translated, words
from tests.support.commands import NOISY_REWARD, ROOT, megarl
from tests.support.pages import code_blocks
from tests.support.tiny import read_jsonl

CLEAN = words(GRPO)


@pytest.fixture
def from_verl(capsys):
    def run(arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(["from-verl", *arguments])
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output

    return run


PASTES = {
    "launcher": ["PYTHONUNBUFFERED=1", "python3", "-u", "-m", "verl.trainer.main_ppo", *CLEAN],
    "ray": ["ray", "job", "submit", "--runtime-env-json={}", "--", "python", "-m", "verl.trainer.main_ppo", *CLEAN],
    "prefixes": [f"+{CLEAN[0]}", f"++{CLEAN[1]}", *CLEAN[2:]],
    "backslashes": ["\\", f" {CLEAN[0]}", " ", f"{CLEAN[1]}\\", f"{CLEAN[2]}\r", "", f"\\\n{CLEAN[3]}"],
    "one argument": ["python3 -m verl.trainer.main_ppo \\\r\n  " + " \\ \n  ".join(CLEAN) + " 2>&1 | tee log"],
    "script's arguments": [f'python3 -m verl.trainer.main_ppo {" ".join(CLEAN)} "$@"'],
    "quotes": [*CLEAN[:1], "data.train_files='train.parquet'", 'algorithm.adv_estimator="grpo"', *CLEAN[3:]],
    "repeated": ["actor_rollout_ref.rollout.n=9", *CLEAN],
    "deleted": [*CLEAN, "data.train_batch_size=9", "~data.train_batch_size"],
    "config": ["--config-path=config", "--config-name", "ppo_trainer.yaml", *CLEAN],
}


@pytest.mark.parametrize("paste", PASTES)
def test_a_pasted_command_gives_the_config_of_a_clean_one(from_verl, paste):
    assert from_verl(PASTES[paste]).out == translate(CLEAN).yaml


@pytest.mark.parametrize(
    ("text", "files"),
    [
        ("['/a b/1.parquet', \"/c,d/2.parquet\"]", ["/a b/1.parquet", "/c,d/2.parquet"]),
        ("[/a/1.parquet, /a/2.parquet]", ["/a/1.parquet", "/a/2.parquet"]),
        ("[~/a.parquet,~/b.parquet]", ["~/a.parquet", "~/b.parquet"]),
        ("~/données/split=train/#1.parquet", "~/données/split=train/#1.parquet"),
        ("'/a/\\${b}.parquet'", "/a/${b}.parquet"),
    ],
)
def test_paths_stay_as_typed(text, files):
    assert translated([*CLEAN, f"data.train_files={text}"]).data.train == files


def test_references_and_mappings_are_resolved(monkeypatch):
    monkeypatch.setenv("BATCH", "32")
    command = f"""{GRPO} @actor.ppo_mini_batch_size=${{data.train_batch_size}} data.train_batch_size=${{oc.env:BATCH}}
        data.max_response_length=${{data.max_prompt_length}} data.val_files=${{data.train_files}}
        trainer.experiment_name='no' trainer.default_local_dir=~/${{trainer.experiment_name}}/n${{@rollout.n}}
        custom_reward_function={{path:r.py,reward_kwargs:{{scale:1e-2,tags:[on,off]}}}}
        +custom_reward_function.reward_kwargs.deep.level=2"""
    expected = {"train.minibatch_rows": 128, "rollout.max_new_tokens": 512, "data.eval": "train.parquet"}
    expected |= {"run.dir": "~/no/n4", "reward.kwargs": {"scale": 0.01, "tags": ["on", "off"], "deep": {"level": 2}}}
    assert_sets(command, expected)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("data.train_files=$HOME/train.parquet", "did not expand $HOME"),
        ("data.train_files=${HOME}/train.parquet", "shell variable"),
        ("data.val_files=$test_files", "did not expand $test_files"),
        ("trainer.experiment_name=run_$(date +%s)", "did not expand $(date +%s)"),
        ("actor_rollout_ref.rollout.n=four", "must be a whole number"),
        ("data.train_batch_size=", "is empty"),
        ("data.train_batch_size=8,16", "sweep"),
        ("data.train_batch_size=${data.train_batch_size}", "cannot be read"),
        ("data.train_files=['a.parquet',", "cannot be read"),
        ("data.train_batch_size=[8]", "must be a whole number"),
        ("data.shuffle=maybe", "must be true or false"),
        ("--config-name=absent", "absent.yaml does not exist"),
        ("--multirun", "not an override"),
    ],
)
def test_a_wrong_argument_is_named_with_its_cause(argument, cause):
    (problem,) = problems([*CLEAN, argument])
    assert cause in problem and argument.partition("=")[0] in problem


def test_another_trainer_is_refused():
    assert "its own trainer" in problems(["python3", "-m", "recipe.dapo.main_dapo", *CLEAN])[0]


def test_a_users_own_config_is_read_below_the_overrides(tmp_path):
    own = "hydra: {searchpath: [file://verl]}\ndefaults: [ppo_megatron_trainer, _self_]\n"
    own += "data: {train_batch_size: 16, max_prompt_length: 1e2, max_response_length: '${data.max_prompt_length}'}"
    (tmp_path / "mine.yaml").write_text(own)
    command = f"--config-path {tmp_path} -cn mine {GRPO} data.train_batch_size=8"
    assert_sets(command, {"rollout.prompts": 8, "rollout.max_new_tokens": 100, "train.recompute": "none"})
    (tmp_path / "mine.yaml").write_text("defaults: [my_base]")
    assert "builds on my_base" in problems(command)[0]


def test_a_value_cannot_leave_its_comment():
    text = translate([*CLEAN, "trainer.validation_data_dir='a\noptim: {lr: 5}\u2028b: 1\x1b[2J'"]).yaml
    assert yaml.safe_load(text) == yaml.safe_load(translate(CLEAN).yaml) and "\x1b" not in text


def test_comments_and_errors_hide_secrets(from_verl):
    unused = [
        "+ray_kwargs.ray_init.runtime_env.env_vars={WANDB_API_KEY:hunter2,HUB_TOKEN:hunter2}",
        "+custom_reward_function.reward_kwargs.api_key=hunter2",
    ]
    text = from_verl([*CLEAN, *unused]).out
    assert "env_vars.HUB_TOKEN=<hidden>" in text and "reward_kwargs" in text and "hunter2" not in text
    refused = ["+trainer.wandb_api_key=hunter2", "reward.sandbox_fusion.url='http://me:hunter2@127.0.0.1/run'"]
    message = from_verl([*CLEAN, *refused], status=2).err
    assert message.count("<hidden>") == 2 and "hunter2" not in message


def test_warnings_and_errors_stay_off_standard_output(from_verl):
    output = from_verl(["--verl-version", "0.2", *words(GRPO), "algorithm.kl_ctrl.kl_coef=0"])
    assert yaml.safe_load(output.out)["algorithm"]["entropy_coef"] == 0.001 and "warning: " in output.err
    output = from_verl([*CLEAN, "trainer.val_only=True", "what=1"], status=2)
    assert output.out == "" and "trainer.val_only" in output.err and "what=1" in output.err
    assert "Give the overrides" in from_verl([], status=2).err


def test_the_manuals_example_prints_the_lines_that_it_shows(from_verl):
    page = ROOT / "docs/verl.md"
    command = shlex.split(code_blocks(page, "sh")[0].replace("\\\n", "").partition(">")[0])
    assert set(code_blocks(page, "yaml")[0].splitlines()) <= set(from_verl(command[2:]).out.splitlines())


@pytest.mark.full
@pytest.mark.parametrize(
    "method",
    [
        "algorithm.adv_estimator=grpo @actor.use_kl_loss=True",
        "algorithm.use_kl_in_reward=True",
    ],
    ids=["grpo", "ppo"],
)
def test_a_translated_config_trains(from_verl, tiny, tmp_path, method):
    rows = [
        {"data_source": "sums", "prompt": f"What is {n} + {n}?", "reward_model": {"ground_truth": str(2 * n)}}
        for n in range(9)
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    (tmp_path / "reward.py").write_text(NOISY_REWARD.replace("reward_func", "compute_score"))
    command = f"""{method} @model.path={tiny()} data.train_files={tmp_path}/train.parquet
        data.val_files=${{data.train_files}} data.train_batch_size=4 data.max_prompt_length=64
        data.max_response_length=8 @rollout.n=4 @rollout.name=vllm @rollout.gpu_memory_utilization=0.6
        @actor.ppo_mini_batch_size=2 @actor.optim.lr=1e-3 custom_reward_function.path={tmp_path}/reward.py
        trainer.device=cpu trainer.total_epochs=1 trainer.val_before_train=False
        trainer.default_local_dir={tmp_path}/run"""
    (tmp_path / "run.yaml").write_text(from_verl(words(command)).out)
    megarl("train", tmp_path / "run.yaml")
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2]  # The ninth problem fills no step, and is dropped.
    assert [line["train/updates"] for line in lines] == [2, 4]  # A mini-batch is two of a step's four prompts.
    assert all(line["train/grad_norm"] > 0 for line in lines)
    assert "eval/accuracy" in lines[-1]
