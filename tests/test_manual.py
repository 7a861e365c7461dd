"""The code and the commands in the manual work as it says."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from megarl import AlgorithmConfig, Row, load_config
from megarl.algorithms.methods import make_estimator
from megarl.config.rules import plugin_references
from megarl.core.plugins import load_plugin
from megarl.models.layout import Layout
from megarl.rollout.group_metadata import build_index, describe_group
from megarl.trainer.batching.packing import plan_microbatches
from megarl.trainer.batching.tree import build_tree
from tests.support.commands import ROOT, megarl
from tests.support.pages import PAGES, code_blocks, page_name, section
from tests.support.tiny import read_jsonl

GUIDES = [ROOT / "docs/api.md", *sorted(ROOT.glob("docs/extending/*.md"))]

# For each command in the guides, by its run.dir: the metrics that its page promises.
PROMISED_METRICS = {
    "runs/reward": ["reward/extra/has_box"],
    "runs/advantage": [],
    "runs/objective": ["train/drift", "train/dropped"],
    "runs/fields": ["train/digits"],
    "runs/second-try": ["agent/retries"],
    "runs/hint": ["env/hints", "hinted/reward"],
    "runs/dialogue": ["agent/turns", "agent/hints", "reward/extra/has_guess"],
    "runs/tool": ["agent/calls", "agent/valid_calls"],
}


def listings(page):
    """Return the files that a page shows, with the text shown. A listing follows a link to its file and a colon."""
    found = re.findall(r"\]\(([^)]+)\):\n\n```\w+\n(.*?)```\n", page.read_text(), re.DOTALL)
    return {(page.parent / link).resolve(): text for link, text in found if "examples/" in link or "families/" in link}


def shell_code(pages):
    """Return the pages' shell blocks, with continued lines joined."""
    return "".join(block for page in pages for block in code_blocks(page, "sh")).replace("\\\n", "")


@pytest.fixture
def training_commands(monkeypatch):
    """The arguments of each `megarl train` in the guides, by its run.dir."""
    monkeypatch.chdir(ROOT)
    lines = shell_code(GUIDES).splitlines()
    commands = [shlex.split(line)[2:] for line in lines if line.startswith("megarl train")]
    return {load_config(config, overrides).run.dir: [config, *overrides] for config, *overrides in commands}


def test_every_example_plug_in_is_shown_in_full():
    shown = [listing for page in PAGES for listing in listings(page).items()]
    assert [page_name(path) for path, text in shown if path.read_text() != text] == []
    assert {path for path, _ in shown} >= {*ROOT.glob("examples/*.py"), *ROOT.glob("examples/*.yaml")}


def test_the_python_snippets_pass_their_own_assertions():
    snippets = [code for page in GUIDES for code in code_blocks(page, "python") if code not in listings(page).values()]
    assert snippets
    for snippet in snippets:
        assert "\nassert " in snippet
        exec(snippet, {})


def test_the_training_commands_name_valid_keys_and_plug_ins(training_commands):
    assert training_commands.keys() == PROMISED_METRICS.keys()
    for config, *overrides in training_commands.values():
        assert all(load_plugin(*reference) for reference in plugin_references(load_config(config, overrides)))


def test_no_example_resumes_the_run_of_a_different_example():
    """It would find that run finished, and train nothing."""
    examples = {}
    for command in re.findall(r"megarl train ([^&#\n]+)", shell_code(PAGES)):
        config, *arguments = shlex.split(command)
        if "--dry-run" in arguments or config == "CONF" or "cluster.address" in command:
            continue
        name = Path(config).stem
        folder = dict(argument.split("=", 1) for argument in arguments).get("run.dir", f"runs/{name}")
        # More steps extend a run.
        settings = [argument for argument in arguments if not argument.startswith("run.")]
        examples.setdefault(folder, set()).add((name, *settings))
    assert "runs/quickstart" in examples
    assert {folder: commands for folder, commands in examples.items() if len(commands) > 1} == {}


def test_the_grading_commands_print_the_promised_rewards(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = code_blocks(ROOT / "docs/extending/rewards.md", "sh")[0].replace("megarl", f"{sys.executable} -m megarl")
    output = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)
    assert [json.loads(line)["reward"] for line in output.splitlines()] == [1.0, 0.2]


@pytest.mark.full
@pytest.mark.parametrize("run_dir", PROMISED_METRICS)
def test_a_training_command_trains_and_logs_the_promised_metrics(run_dir, training_commands, tmp_path):
    megarl("train", *training_commands[run_dir], f"run.dir={tmp_path}", "checkpoint.final=false")
    (line,) = read_jsonl(tmp_path / "metrics.jsonl")
    # A hint is given only where every sample was wrong, and the hinted ones may all be wrong too.
    assert all(line[name] > 0 or name == "hinted/reward" for name in PROMISED_METRICS[run_dir]), line
    assert line["train/grad_norm"] > 0
    assert line["reward/errors"] == 0 and line["rollout/logprob_gap"] < 1e-3


def test_the_worked_example_of_a_step_has_the_right_numbers():
    text = section(ROOT / "docs/concepts.md", "## One step in numbers")
    stated = {name: int(count.replace(",", "")) for name, count in re.findall(r"(?m)^\| ([^|]+) \| ([\d,]+) \|", text)}
    groups = [[Row(np.full(100, group), np.full(200, sample)) for sample in range(8)] for group in range(16)]
    index = build_index([describe_group(rows, range(8), [0.0] * 8) for rows in groups])
    layout = Layout(tp=2, pp=1, cp=1, ep=1, dp=2, stage_layers=(1,), sequence_parallel=False)
    plan = plan_microbatches(index, np.arange(64), layout, 2048, share_prefixes=True)
    inputs = [row.input_ids for row in groups[0]]
    assert stated["Rows"] == len(index)
    assert stated["Tokens of a group, as separate rows"] == build_tree(inputs, share_prefixes=False).size
    assert stated["Tokens of a group, as a prefix tree"] == build_tree(inputs, share_prefixes=True).size
    assert stated["Micro-batches in an update"] == sum(map(len, plan))
    assert {stated["Micro-batches on each replica"]} == set(map(len, plan))

    config = AlgorithmConfig()
    advantages = make_estimator(config)(np.array([1.0] * 2 + [0.0] * 6), np.zeros(8, int), config)
    assert all(f"{abs(advantage):.2f}" in text for advantage in advantages)
