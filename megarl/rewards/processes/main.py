"""The entry point of a reward subprocess."""

import os
import signal
import socket
import sys
import traceback

from megarl.core.printable import make_output_printable
from megarl.core.redaction import redact_secrets
from megarl.core.system.processes import die_with_parent, fork_under_supervisor


def main(descriptor: int) -> None:
    """Serve reward requests on the socket with this file descriptor, and never return."""
    # A supervisor kills everything that the reward has started. They are forked first, while this process is small and
    # has no threads. There are two so that one survives: Ray kills an actor's direct children when the actor ends.
    fork_under_supervisor()
    fork_under_supervisor()
    die_with_parent()
    os.setpgid(0, 0)  # A reward that signals its own process group spares the supervisors.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(descriptor, False)
    _survive_stop_signals()
    make_output_printable()

    from megarl.rewards.processes.worker import serve

    # os._exit does not wait for threads or processes that the reward has started.
    try:
        serve(socket.socket(fileno=descriptor))
    except BaseException:
        print(redact_secrets(traceback.format_exc()), file=sys.stderr)
        os._exit(1)
    os._exit(0)


def _survive_stop_signals() -> None:
    """Make this process ignore stop signals, while the processes that the reward starts still obey them.

    A scheduler signals every process of a job, and that must not fail episodes. This uses a handler that does nothing,
    because children would inherit an ignored or blocked signal, whereas `exec` resets a handler.
    """

    from megarl.core.system.stop import STOP_SIGNALS  # It imports NumPy, which starts threads.

    def do_nothing(*_: object) -> None:
        pass

    def reset_in_child() -> None:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is do_nothing:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    for number in STOP_SIGNALS:
        signal.signal(number, do_nothing)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Blocked across a fork, so that a signal that comes before the child has reset its handlers is not lost.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS),
        after_in_child=reset_in_child,
    )
