"""Starts and ends one SGLang server subprocess, and chooses its command-line flags."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import Any

from megarl.core.errors import RunError, ServerLost, UserError
from megarl.core.system.network import LOOPBACK
from megarl.core.system.stop import blocking_stop_signals
from megarl.engines.interface import EngineSettings
from megarl.engines.sglang.environment import server_environment
from megarl.engines.sglang.temp_files import FOLDER_VARIABLE, ServerTempFiles, make_temp_folder
from megarl.planning.server_sizing import decode_graph_batch, flag_name, integer_flag, shared_memory_fraction
from megarl.tracking.logs import tail

# SGLang reserves a few positions of its context length. No request goes beyond the model's real context.
_CONTEXT_MARGIN = 8
SHARED_MEMORY_FRACTION = 0.78  # For a GPU of unknown size. `shared_memory_fraction` gives about this for 80 GB.
_MEMORY_ADVICE = " Lower rollout.server_args.mem_fraction_static or rollout.concurrency, or raise rollout.tp."


def server_flags(settings: EngineSettings) -> dict[str, Any]:
    """Return the server's flags by name. The user's `rollout.server_args` override megarl's."""
    context = settings.max_length + _CONTEXT_MARGIN
    flags: dict[str, Any] = {
        "model_path": settings.model.path,
        "load_format": "dummy" if settings.model.is_megatron or settings.quantization else "auto",
        "host": LOOPBACK,
        "port": settings.ports[0],
        "nccl_port": settings.ports[1],
        "dtype": settings.dtype,
        "tp_size": settings.tp,
        "context_length": context,
        "max_running_requests": settings.concurrency,
        "random_seed": settings.seed % 2**31,
        "enable_deterministic_inference": settings.deterministic,  # Without it, seeds are silently ignored.
        "skip_tokenizer_init": not settings.reads_text,
        "skip_server_warmup": True,
        "log_level_http": "warning",
    }
    if settings.quantization:
        flags |= {"quantization": "fp8", "json_model_override_args": {"quantization_config": settings.quantization}}
    user_flags = {flag_name(name): value for name, value in settings.server_args.items()}
    if settings.gpus:
        flags |= _gpu_flags(settings, user_flags)
    else:
        flags |= {
            "device": "cpu",
            "attention_backend": "torch_native",
            "disable_overlap_schedule": True,
            "sleep_on_idle": True,
            "max_total_tokens": max(16384, 2 * context),
        }
    return flags | user_flags


def _gpu_flags(settings: EngineSettings, user_flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that size the CUDA graphs and, on a shared GPU, leave memory for the trainer."""
    flags: dict[str, Any] = {}
    size, tp = settings.gpu_bytes, settings.tp
    if size:
        running = min(integer_flag(user_flags, "max_running_requests", settings.concurrency), settings.concurrency)
        flags["cuda_graph_max_bs_decode"] = decode_graph_batch(size, tp, settings.load, running)
    if settings.is_shared:
        fraction = shared_memory_fraction(size, tp, flags | user_flags) if size else SHARED_MEMORY_FRACTION
        flags |= {"enable_memory_saver": True, "mem_fraction_static": fraction}
    return flags


class ServerProcess:
    """A running server subprocess, whose output goes to its log file."""

    def __init__(self, settings: EngineSettings, key: str) -> None:
        self._log = settings.log
        folder, flags = make_temp_folder(), server_flags(settings)
        if settings.reads_text:
            flags.setdefault("tokenizer_path", settings.model.tokenizer_folder(folder / "tokenizer"))
        arguments = [word for name, value in flags.items() for word in _flag_arguments(name, value)]
        environment = server_environment(settings) | dict.fromkeys(("TMPDIR", FOLDER_VARIABLE), str(folder))
        command = [sys.executable, "-m", "megarl.engines.sglang.main", settings.model.architecture.family]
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


def _flag_arguments(name: str, value: Any) -> list[str]:
    """Return the command-line arguments of one flag. None and False give none."""
    flag = f"--{name.replace('_', '-')}"
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    values = value if isinstance(value, list) else [value]
    return [flag, *(json.dumps(item) if isinstance(item, dict) else str(item) for item in values)]
