"""Helpers that run the `megarl` command as a user does, and find any process that it leaves behind."""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import yaml

from megarl.core.system.processes import kill
from megarl.engines.ports import free_ports
from tests.support.tiny import write_jsonl

ROOT = Path(__file__).parents[2]
_MARK = "MEGARL_TEST_COMMAND"

# Varied and repeatable, so that every group has advantages.
NOISY_REWARD = """
import zlib

def reward_func(data_source, solution_str, ground_truth, extra_info):
    return zlib.crc32(solution_str.encode()) % 5 / 4
"""


class Command:
    """A running command. Its processes inherit a variable that identifies them even after their parents exit."""

    def __init__(self, *arguments, torchrun=0, environment=None, program=("-m", "megarl"), cwd=ROOT):
        self._mark = uuid.uuid4().hex
        launcher = []
        if torchrun:
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={torchrun}", "--master-addr=127.0.0.1"]
            launcher.append(f"--master-port={free_ports(1)[0]}")
        self.process = subprocess.Popen(
            [sys.executable, *launcher, *map(str, [*program, *arguments])],
            cwd=cwd,
            # Ray's workers rename themselves, which would otherwise overwrite what psutil reads.
            env=os.environ | {_MARK: self._mark, "SPT_NOENV": "1"} | (environment or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill(self.processes())
        self.process.stdout.close()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found

    def wait_until(self, condition, seconds=400):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None or condition(), self.finish()
            assert time.monotonic() < deadline, "the condition was never met"
            time.sleep(0.002)

    def finish(self, status=None):
        """Return the output, once the command and every process that it started have ended."""
        output = self.process.communicate(timeout=800)[0]
        assert status in (None, self.process.returncode), output[-4000:]
        deadline = time.monotonic() + 20
        while left := self.processes():
            assert time.monotonic() < deadline, f"left behind: {[p.cmdline() for p in left]}"
            time.sleep(0.2)
        return output


def megarl(*arguments, status=0, **options):
    with Command(*arguments, **options) as command:
        return command.finish(status)


def write_live_config(folder, model, reward=NOISY_REWARD):
    """Write the config of a small run that generates rollouts into `folder`/run, and return its path."""
    problems = [{"prompt": f"What is {n} + {n * 7}{'?' * n}", "answer": n * 8} for n in range(10)]
    (folder / "reward.py").write_text(reward)
    config = {
        "model": {"path": str(model)},
        "data": {"train": str(write_jsonl(folder / "train.jsonl", problems))},
        "rollout": {"prompts": 3, "samples": 4, "max_new_tokens": 8},
        "reward": {"path": str(folder / "reward.py"), "workers": 1},
        "optim": {"lr": 0.01},
        "cluster": {"gpus_per_node": 0},
        "run": {"dir": str(folder / "run"), "steps": 3, "save_rollouts": True},
    }
    (folder / "conf.yaml").write_text(yaml.safe_dump(config))
    return folder / "conf.yaml"


def script(name, *arguments, **environment):
    environment = (
        os.environ
        | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
        | {"MASTER_PORT": str(free_ports(1)[0])}
        | environment
    )
    result = subprocess.run([ROOT / "examples" / name, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
