"""Starting and ending an SGLang server's process: its ports, its errors and its temporary files."""

import asyncio
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from megarl.core.errors import ServerLost, UserError
from megarl.core.records import Sampling
from megarl.engines.ports import first_ephemeral_port, free_port_block, free_ports
from megarl.engines.sglang.engine import SglangEngine
from megarl.engines.sglang.flags import server_flags
from megarl.engines.sglang.server import ServerProcess
from megarl.engines.sglang.temp_files import ServerTempFiles
from tests.engines.helpers import PROMPT, settings_for, shared_memory_of


def test_ports_are_explicit_distinct_and_not_ephemeral(tiny, tmp_path):
    (taken,) = free_ports(1)
    with socket.create_server(("127.0.0.1", taken)):
        ports = free_ports(128, start=taken)
    assert len(set(ports)) == 128 and taken not in ports and max(ports) < first_ephemeral_port()
    flags = server_flags(replace(settings_for(tiny(), tmp_path), ports=tuple(ports[:2])))
    assert [flags["port"], flags["nccl_port"]] == ports[:2]


def test_blocks_of_ports_avoid_those_in_use_and_other_lanes():
    taken = free_port_block("127.0.0.2", lane=0)[5]
    with socket.create_server(("127.0.0.2", taken)):
        first, second = ({port for _ in range(500) for port in free_port_block("127.0.0.2", lane)} for lane in (0, 1))
    assert taken not in first and not first & second and max(first | second) < first_ephemeral_port()


@pytest.mark.full
def test_a_server_that_cannot_start_says_why(tiny, tmp_path):
    engine = SglangEngine(replace(settings_for(tiny(), tmp_path), server_args={"no_such_flag": 1}))
    with pytest.raises(UserError, match=r"rollout.server_args: .*--no-such-flag"):
        asyncio.run(engine.start())


@pytest.mark.full
def test_a_split_server_that_is_killed_leaves_nothing(tiny, tmp_path):
    async def run():
        engine = SglangEngine(replace(settings_for(tiny(), tmp_path), tp=2))
        try:
            await engine.start()
            folder = Path(psutil.Process(engine.server.process._process.pid).environ()["TMPDIR"])
            assert (await engine.generate(PROMPT, Sampling(2), 0)).output_ids.size == 2 and folder.exists()
            files = shared_memory_of(engine.server)
            assert isinstance(await engine.server.mark_lost("was killed"), ServerLost)
            assert any(file.name.startswith("sgl_shm_") for file in files)
            assert not any(map(Path.exists, [folder, *files]))
        finally:
            await engine.stop()

    asyncio.run(run())


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_a_servers_temp_folder_goes_with_it(end, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("long" * 20)))
    process = ServerProcess(settings_for(tiny(), tmp_path), "key")
    folder = Path(psutil.Process(process._process.pid).environ()["TMPDIR"])
    was_there = folder.is_dir()
    getattr(process, end)()
    assert was_there and not folder.exists() and len(str(folder)) < 70, "its sockets' paths must fit"


HOLDER = """
import mmap, multiprocessing.resource_tracker, os, sys
multiprocessing.resource_tracker.register = lambda *_: None  # The tracker is killed with a server's other processes.
lock, held = multiprocessing.get_context("spawn").Lock(), []
print("/dev/shm/sem." + lock._semlock.name[1:], end=" ")
for name in (f"/dev/shm/sgl_shm_mq_{os.getpid()}_0", f"/dev/shm/torch_{os.getpid()}_0"):
    os.ftruncate(file := os.open(name, os.O_CREAT | os.O_RDWR), 8)
    held.append(mmap.mmap(file, 8))
    print(name, end=" ")
print(flush=True)
sys.stdin.read()
"""


def test_a_server_that_dies_as_it_starts_loses_its_own_shared_memory_and_no_other(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "process_group": 0}
    ours, other = (subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) for _ in range(2))
    files = [Path(name) for process in (ours, other) for name in process.stdout.readline().split()]
    temp_files = ServerTempFiles(ours.pid, tmp_path)
    temp_files.note_shared_memory()
    for process in (ours, other):
        process.kill()
        process.communicate()
    temp_files.remove()
    left = [file.exists() for file in files]
    for file in files:
        file.unlink(missing_ok=True)
    assert left == [False, False, True, True, True, True], "the third stands for a file of the trainer's"
