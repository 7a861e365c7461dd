"""The entry point of a server process: `python -m megarl.engines.sglang.main MODEL_FILES [SGLang's flags]`.

The process leads its own process group. It reads its API key from standard input, and its temp folder from
MEGARL_SERVER_FOLDER.
"""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megarl.core.redaction import HIDDEN
from megarl.engines.sglang.temp_files import FOLDER_VARIABLE, ServerTempFiles

_INIT_METHOD = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"


def main(model_files: list[str], flags: list[str]) -> None:
    """Run SGLang's HTTP server until standard input closes. `model_files` are SGLang's own for the model."""
    key = os.read(0, 256).decode()
    _hide_in_logs(key)
    folder = Path(os.environ[FOLDER_VARIABLE])
    temp_files = ServerTempFiles(os.getpid(), folder)
    threading.Thread(target=_exit_with_parent, args=(temp_files,), daemon=True).start()
    options: dict[str, Any] = {}
    try:
        if not os.environ.get("CUDA_VISIBLE_DEVICES"):
            from megarl.platform import sglang_patches

            sglang_patches.prepare(model_files)
            options["run_scheduler_process_func"] = sglang_patches.run_scheduler

        from sglang.srt.entrypoints.http_server import launch_server
        from sglang.srt.server_args import prepare_server_args

        arguments = prepare_server_args([*flags, "--api-key", key, "--admin-api-key", key])
        with _rendezvous(arguments, folder):
            arguments.resolve_once()
            launch_server(arguments, **options)
    finally:
        temp_files.remove()


@contextmanager
def _rendezvous(arguments: Any, folder: Path) -> Iterator[None]:
    """Give the server's ranks a place to meet within the block. Their own would listen on every interface."""
    if arguments.nnodes == 1:
        os.environ[_INIT_METHOD] = f"file://{folder}/store"
        yield
        return
    from torch.distributed import TCPStore

    host, port = arguments.dist_init_addr.rsplit(":", 1)
    os.environ[_INIT_METHOD] = f"tcp://{host}:{port}"
    # With these variables rank 0 joins the store like any other rank, as it does under torchrun.
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_ADDR=host, MASTER_PORT=port)
    if arguments.node_rank == 0:
        listener = socket.create_server((host, int(port)))
        _store = TCPStore(host, int(port), is_master=True, master_listen_fd=listener.detach())
    yield


def _hide_in_logs(key: str) -> None:
    """Redact the API key from every log record, since SGLang logs all its arguments."""
    make_record = logging.getLogRecordFactory()

    def without_key(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if key in str(record.msg) or key in str(record.args):
            record.msg, record.args = record.getMessage().replace(key, HIDDEN), ()
        return record

    logging.setLogRecordFactory(without_key)


def _exit_with_parent(temp_files: ServerTempFiles) -> None:
    """Kill the process group once standard input closes, as it does when the worker stops the server or dies."""
    os.read(0, 1)
    try:
        temp_files.remove()
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1].split(","), sys.argv[2:])
