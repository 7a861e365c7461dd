"""The entry point of a server process: `python -m megarl.engines.sglang.main FAMILY [SGLang's flags]`.

It leads a process group. Its key comes on standard input, and its temp folder in a variable.
"""

import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from megarl.core.redaction import HIDDEN
from megarl.engines.sglang.leftovers import FOLDER_VARIABLE, Leftovers


def main(family: str, flags: list[str]) -> None:
    key = os.read(0, 256).decode()
    _hide_in_logs(key)
    folder = Path(os.environ[FOLDER_VARIABLE])
    leftovers = Leftovers(os.getpid(), folder)
    threading.Thread(target=_end_with_owner, args=(leftovers,), daemon=True).start()
    # The default rendezvous listens on every interface, whatever --host says.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
    options: dict[str, Any] = {}
    try:
        if not os.environ.get("CUDA_VISIBLE_DEVICES"):
            from megarl.platform import sglang_patches

            sglang_patches.prepare(family)
            options["run_scheduler_process_func"] = sglang_patches.run_scheduler

        from sglang.srt.entrypoints.http_server import launch_server
        from sglang.srt.server_args import prepare_server_args

        arguments = prepare_server_args([*flags, "--api-key", key, "--admin-api-key", key])
        arguments.resolve_once()
        launch_server(arguments, **options)
    finally:
        leftovers.remove()


def _hide_in_logs(key: str) -> None:
    """SGLang logs all its arguments."""
    make_record = logging.getLogRecordFactory()

    def without_key(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if key in str(record.msg) or key in str(record.args):
            record.msg, record.args = record.getMessage().replace(key, HIDDEN), ()
        return record

    logging.setLogRecordFactory(without_key)


def _end_with_owner(leftovers: Leftovers) -> None:
    """Standard input closes when the owner asks for the end, and also when it is killed."""
    os.read(0, 1)
    try:
        leftovers.remove()
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
