"""The start of a reward process. Its supervisors are forked first, while it is small and has no threads."""

import os
import signal
import socket
import sys
import traceback

from megarl.core.printable import make_output_printable
from megarl.core.redaction import redact_secrets
from megarl.core.system.processes import die_with_parent, fork_under_supervisor


def main(descriptor: int) -> None:
    # Two, so that either can be killed. Ray kills an actor's direct children when the actor ends.
    fork_under_supervisor()
    fork_under_supervisor()
    die_with_parent()
    os.setpgid(0, 0)  # A reward that signals its own process group spares the supervisors.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(descriptor, False)
    _survive_stop_signals()
    make_output_printable()

    from megarl.rewards.processes.worker import serve

    # It exits without waiting for threads or processes that the reward has started.
    try:
        serve(socket.socket(fileno=descriptor))
    except BaseException:
        print(redact_secrets(traceback.format_exc()), file=sys.stderr)
        os._exit(1)
    os._exit(0)


def _survive_stop_signals() -> None:
    """A scheduler signals every process, which must not fail episodes. A reward's children still end on SIGTERM.

    They would inherit an ignored or a blocked signal, as Ray's actors have them, but `exec` resets a handler.
    """

    from megarl.core.system.stop import STOP_SIGNALS  # It imports NumPy, which starts threads.

    def carry_on(*_: object) -> None:
        pass

    def reset_in_child() -> None:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is carry_on:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    for number in STOP_SIGNALS:
        signal.signal(number, carry_on)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Blocked across a fork, so that a signal that comes before the child has reset its handlers is not lost.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS),
        after_in_child=reset_in_child,
    )
