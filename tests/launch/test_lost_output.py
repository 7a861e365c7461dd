"""A run whose output nobody reads any more."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support.commands import ROOT, Command, write_live_config
from tests.support.tiny import read_jsonl

SHOWING = """
import sys
from pathlib import Path
from megarl.core.records import Notice, Phase
from megarl.tracking.logs import output_to
from megarl.tracking.terminal import Terminal

with output_to(Path(sys.argv[1])) as file, Terminal(file) as terminal:
    terminal.show(Notice("first"))
    sys.stdin.read()
    for step in range(int(sys.argv[2])):
        terminal.show(Phase("update", step, 9))
        terminal.show(Notice(f"line {step}"))
print("the last words", file=sys.stderr)
print("and the very last")
sys.exit(75)
"""


@pytest.mark.parametrize("lines", [0, 3])
@pytest.mark.parametrize("connect", [os.pipe, pty.openpty], ids=["pipe", "terminal"])
def test_what_cannot_be_shown_goes_to_the_log_and_the_exit_status_stays(connect, lines, tmp_path):
    reader, writer = connect()
    command = [sys.executable, "-c", SHOWING, tmp_path / "log", str(lines)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=writer, stderr=writer) as process:
        os.close(writer)
        shown = b""
        while b"first" not in shown:
            shown += (more := os.read(reader, 4096))
            assert more, shown
        os.close(reader)
    log = (tmp_path / "log").read_text()
    assert process.returncode == 75 and "Traceback" not in log
    assert [text for text in [*(f"line {n}" for n in range(lines)), "the last words"] if text not in log] == []


@pytest.mark.full
@pytest.mark.parametrize(("torchrun", "log"), [(0, "launcher.log"), (2, "rank-0.log")], ids=["ray", "torchrun"])
def test_a_run_goes_on_when_its_reader_goes_away(torchrun, log, tiny, tmp_path):
    with Command("train", write_live_config(tmp_path, tiny()), torchrun=torchrun) as command:
        assert any("logs are in" in line for line in command.process.stdout)
        command.process.stdout.close()
        if not torchrun:  # What a shell does to its jobs when their terminal closes.
            command.wait_until((tmp_path / "run/rollouts/step-000001.jsonl").exists)
            os.killpg(command.process.pid, signal.SIGHUP)
        assert command.process.wait(800) == 0
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 3 and (tmp_path / "run/hf").exists()
    assert "step 3/3" in (tmp_path / "run/logs" / log).read_text()
