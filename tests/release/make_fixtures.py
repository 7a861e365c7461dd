"""Make a release's fixtures with that release's own code: python -m tests.release.make_fixtures COMMIT NAME"""

import argparse
import importlib.metadata
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from safetensors.torch import load_file, save_file

from tests.support.tiny import make_tokenizer, read_jsonl, write_jsonl, write_tiny_model

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# Checkpoints record where they were written, so the fixtures are made in a folder that says nothing of the machine.
WORK = Path("/tmp/megarl-fixtures")
HAND_WRITTEN = ("configs", "plugins")
MODEL_SIZE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 4}

PASSAGES = {
    "Nile": "The Nile flows north through Sudan and Egypt. Cairo lies on the river, near its delta by the sea.",
    "Danube": "The Danube rises in the Black Forest. The river passes Vienna and Budapest and ends in the Black Sea.",
    "Vienna": "Vienna is the capital of Austria. It is known for its music and its cafés.",
    "Cairo": "Cairo is the capital of Egypt, and its largest city.",
    "Iron": "Iron is a metal. Its symbol is Fe.",
}
TOOL_CALLS = [
    ("search", {"query": "Which river ends in the Black Sea?"}),
    ("search", {"query": ["capital of Egypt", "CAFÉS", "zebra"]}),
    ("visit", {"url": "doc/3"}),
    ("days_between", {"start": "1969-07-20"}),
    ("days_between", {"start": "2001-01-01", "end": "1999-01-01"}),
    ("weather", {"cities": ["Oslo", "Nairobi"]}),
    ("weather", {"cities": ["Atlantis"]}),
]

# What the tests repeat: a command, its torchrun ranks (0 for none), and the outputs that are kept to compare with.
CASES = {
    "resume_critic": {
        "arguments": ["train", "configs/critic.yaml"],
        "outputs": ["runs/critic/metrics.jsonl", "runs/critic/hf/*.safetensors", "runs/critic/rollouts/*6.jsonl"],
    },
    "resume_experts": {
        "arguments": ["train", "configs/experts.yaml"],
        "torchrun": 2,
        "outputs": ["runs/experts/metrics.jsonl", "runs/experts/hf/*.safetensors"],
    },
    "train_plugins": {
        "arguments": ["train", "configs/plugins.yaml"],
        "outputs": ["runs/plugins/metrics.jsonl", "runs/plugins/hf/*.safetensors", "runs/plugins/rollouts/*2.jsonl"],
    },
    "evaluate_dialogue": {"arguments": ["eval", "configs/dialogue.yaml"], "outputs": ["runs/critic/eval/2/res*"]},
    "evaluate_tools": {"arguments": ["eval", "configs/tools.yaml"], "outputs": ["runs/tools/eval/1/res*"]},
    "convert_checkpoint": {
        "arguments": ["convert", "runs/critic/checkpoints/step-000003", "exported", "--to", "hf"],
        "outputs": ["exported/*.safetensors"],
    },
}


class Release:
    """Runs Python with an exported commit in place of this checkout."""

    def __init__(self, source):
        self.source = source
        self.environment = os.environ | {
            "PYTHONPATH": str(source),
            "PYTHONDONTWRITEBYTECODE": "1",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        imported = self.python("-c", "import megarl; print(megarl.__file__)").strip()
        if not Path(imported).is_relative_to(source):
            sys.exit(f"Python imports {imported}, not the release in {source}.")

    def python(self, *arguments, folder=WORK):
        print("python", *arguments, flush=True)
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(command, cwd=folder, env=self.environment, text=True)

    def megarl(self, *arguments, torchrun=0, folder=WORK):
        launcher = []
        if torchrun:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={torchrun}", "--master-addr=127.0.0.1"]
            launcher.append(f"--master-port={port}")
        return self.python(*launcher, "-m", "megarl", *arguments, folder=folder)


def install_dropped_dependencies(source):
    """Install the release's pins that this environment lacks into `source`, where only the release finds them."""
    installed = {canonicalize_name(distribution.name) for distribution in importlib.metadata.distributions()}
    needed = tomllib.loads((source / "pyproject.toml").read_text())["project"]["dependencies"]
    if missing := [text for text in needed if canonicalize_name(Requirement(text).name) not in installed]:
        uv = subprocess.check_output([ROOT / "tools/install.sh", "--tools"], text=True).splitlines()[0]
        install = [uv, "pip", "install", "--system-certs", "--quiet", "--no-deps", "--python", sys.executable]
        subprocess.run(
            [*install, "--target", source, "--constraints", source / "requirements.txt", *missing], check=True
        )


def write_inputs(previous):
    """Write the models and the data, and copy the hand-written configs and plug-ins from the previous fixtures."""
    for name in HAND_WRITTEN:
        shutil.copytree(previous / name, WORK / name, dirs_exist_ok=True)
    write_tiny_model(WORK / "models/dense", "llama", **MODEL_SIZE)
    expert_size = {"moe_intermediate_size": 8, "tie_word_embeddings": True}
    write_tiny_model(WORK / "models/experts", "qwen3_moe", **MODEL_SIZE, **expert_size)
    write_calling_model(WORK / "models/caller")
    problems = [
        {"prompt": f"{n} + {7 * n} =", "answer": str(8 * n), "data_source": "sums", "extra_info": {"level": n % 3}}
        for n in range(11)
    ]
    write_jsonl(WORK / "data/train.jsonl", problems[:8])
    write_jsonl(WORK / "data/test.jsonl", problems[8:])
    write_jsonl(WORK / "data/passages.jsonl", [{"title": title, "text": text} for title, text in PASSAGES.items()])


def write_calling_model(folder):
    """Write a model that answers any prompt with one of TOOL_CALLS, each of which is a single token."""
    tokenizer = make_tokenizer()
    calls = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in TOOL_CALLS]
    tokenizer.add_tokens([f"<tool_call>{call}</tool_call>" for call in calls])
    size = MODEL_SIZE | {"hidden_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    write_tiny_model(folder, "llama", vocab_size=len(tokenizer), tie_word_embeddings=False, **size)
    tokenizer.save_pretrained(folder)
    weights = {name: torch.zeros_like(tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"] += 1
    weights["model.norm.weight"] += 1
    weights["lm_head.weight"][-len(calls) :] = 4
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def make_critic_run(release):
    """Finish a run at step 2 and evaluate it. Then extend it, and stop it with SIGTERM once step 3 is logged."""
    release.megarl("train", "configs/critic.yaml", "run.steps=2")
    release.megarl("eval", "configs/critic.yaml", "model.path=runs/critic/hf")
    command, metrics = [sys.executable, "-m", "megarl", "train", "configs/critic.yaml"], "runs/critic/metrics.jsonl"
    with subprocess.Popen(command, cwd=WORK, env=release.environment) as run:
        while run.poll() is None and '"step": 3' not in (WORK / metrics).read_text():
            time.sleep(0.002)
        run.send_signal(signal.SIGTERM)
    last_step = read_jsonl(WORK / metrics)[-1]["step"]
    if (run.returncode, last_step) != (75, 3):
        sys.exit(f"The run ended at step {last_step} with status {run.returncode}, not at step 3 with 75. Try again.")
    shutil.copytree(WORK / "runs/critic/rollouts", WORK / "rollouts")


def make_other_files(release):
    """Make the fixed_layout run, the converted folder, the corpus index and the list of the public surface."""
    release.megarl("train", "configs/experts.yaml", "run.steps=2", torchrun=2)
    release.megarl("convert", "models/experts", "converted", "--to", "megatron")
    release.megarl("data", "index", "data/passages.jsonl", "index")
    (WORK / "surface.json").write_text(release.python("-P", HERE / "surface.py"))


def record_case(release, name):
    """Run a case on a copy of the fixtures, and keep its command and its outputs under expected/."""
    case, expected = CASES[name], WORK / "expected" / name
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(WORK, Path(scratch, "copy"))
        release.megarl(*case["arguments"], torchrun=case.get("torchrun", 0), folder=copy)
        for pattern in case["outputs"]:
            if not (paths := list(copy.glob(pattern))):
                sys.exit(f"{name} wrote no {pattern}.")
            for path in paths:
                target = expected / path.relative_to(copy)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
    command = {"arguments": case["arguments"], "torchrun": case.get("torchrun", 0)}
    (expected / "command.json").write_text(json.dumps(command) + "\n")


def publish(release, destination):
    """Copy the fixtures without their logs, and refuse any file that names this machine."""
    for logs in list(WORK.glob("runs/**/logs")):
        shutil.rmtree(logs)
    private = [ROOT, release.source, sys.prefix, sys.base_prefix, f"{Path.home()}/"]
    # A very short host name would match a tensor's bytes by chance.
    private += [name for name in [socket.gethostname()] if len(name) > 4]
    for path in filter(Path.is_file, WORK.rglob("*")):
        if found := [str(text) for text in private if str(text).encode() in path.read_bytes()]:
            sys.exit(f"{path} contains {found[0]}.")
    shutil.copytree(WORK, destination, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release's commit")
    parser.add_argument("name", help="the new folder in tests/release, such as v2")
    arguments = parser.parse_args()
    destination = HERE / arguments.name
    for folder in (destination, WORK):
        if folder.exists():
            parser.error(f"{folder} already exists. Remove it first.")
    previous = max(HERE.glob("v[0-9]*"), key=lambda folder: int(folder.name[1:]))
    WORK.mkdir()
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.check_output(["git", "archive", arguments.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        install_dropped_dependencies(Path(source))
        release = Release(Path(source))
        write_inputs(previous)
        make_critic_run(release)
        make_other_files(release)
        for name in CASES:
            record_case(release, name)
        publish(release, destination)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
