"""Starts and ends an SGLang server's subprocess on this node."""

import contextlib
import os
import signal
import subprocess
import sys

from megarl.core.errors import RunError, ServerLost, UserError
from megarl.core.system.stop import blocking_stop_signals
from megarl.engines.interface import EngineSettings
from megarl.engines.sglang.environment import server_environment
from megarl.engines.sglang.flags import command_line, server_flags
from megarl.engines.sglang.temp_files import FOLDER_VARIABLE, ServerTempFiles, make_temp_folder
from megarl.tracking.logs import tail

_MEMORY_ADVICE = " Lower rollout.server_args.mem_fraction_static or rollout.concurrency, or raise rollout.tp."


class ServerProcess:
    """A running server subprocess, whose output goes to its log file."""

    def __init__(self, settings: EngineSettings, key: str) -> None:
        self._log = settings.log
        folder, flags = make_temp_folder(), server_flags(settings)
        if settings.reads_text:
            flags.setdefault("tokenizer_path", settings.model.tokenizer_folder(folder / "tokenizer"))
        arguments = command_line(flags)
        environment = server_environment(settings) | dict.fromkeys(("TMPDIR", FOLDER_VARIABLE), str(folder))
        model_files = settings.model.architecture.sglang_modules or [settings.model.architecture.family]
        command = [sys.executable, "-m", "megarl.engines.sglang.main", ",".join(model_files)]
        with self._log.open("a") as log, blocking_stop_signals():
            # The server kills its whole process group when this pipe closes, so it cannot outlive the worker.
            self._process = subprocess.Popen(
                [*command, *arguments], env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
            )
        self.temp_files = ServerTempFiles(self._process.pid, folder)
        assert self._process.stdin
        os.write(self._process.stdin.fileno(), key.encode())  # Not as a flag, which other users could read.

    def check(self) -> None:
        """Raise if the process has exited."""
        if (status := self._process.poll()) is not None:
            if status == 2:  # This is argparse's status for a bad flag.
                raise UserError(f"rollout.server_args: {tail(self._log, lines=1)}")
            raise self.error(f"ended with status {status}", ServerLost)

    def error(self, what: str, kind: type[RunError] = RunError) -> RunError:
        """Return an error that says `what` the server did, followed by the end of its log."""
        end = tail(self._log)
        return kind(
            f"An SGLang server {what}.{_MEMORY_ADVICE * ('out of memory' in end)} The end of {self._log}:\n{end}"
        )

    def kill(self) -> None:
        """Kill all of the server's processes, and remove its temporary files."""
        self.temp_files.note_shared_memory()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # Its other processes may outlive the first.
        self._process.wait()
        self.temp_files.remove()

    def stop(self) -> None:
        """Ask the server to exit, and kill whatever is left after 5 seconds."""
        assert self._process.stdin
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
