"""The errors that end a command with a message and an exit status, but without a traceback."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class MegarlError(Exception):
    """The base of all errors that megarl expects. The command prints the message and exits with `exit_status`."""

    exit_status = 1
    is_on_all_ranks = False  # True if every rank raises it. Only then can they still save a checkpoint together.


class UserError(MegarlError):
    """A setting or an input file is wrong. The message names the cause and the fix."""

    exit_status = 2


class RunError(MegarlError):
    """The run cannot continue, for a known cause that is not a mistake in its settings."""


class ServerLost(RunError):
    """An SGLang server died or hangs. The run can continue once the server is replaced."""


class ProcessDied(RunError):
    """A process of the run ended without raising an error, as after a kill or a segmentation fault."""


class ServiceError(RunError):
    """A service that an episode needs is down. The episode fails: it is counted as failed and is not trained on."""


class ToolError(Exception):
    """A tool cannot do what the model asked. The message is sent to the model, and the episode continues."""


class Preempted(MegarlError):
    """A signal asked the run to stop. The exit status is EX_TEMPFAIL, which means "run the same command again"."""

    exit_status = 75

    def __str__(self) -> str:
        return "Stopped by a signal. The same command resumes from the newest checkpoint."


def nearest(word: object, choices: Iterable[object]) -> str:
    """Return the choice whose spelling is closest to `word`, for a "Did you mean" hint."""
    return difflib.get_close_matches(str(word), [str(choice) for choice in choices], n=1, cutoff=0)[0]


def missing_path(setting: str, path: str | Path) -> UserError:
    """Return the error for a path that does not exist. It suggests a similar path that does."""
    absent = Path(path)
    while not absent.parent.exists():
        absent = absent.parent
    siblings = [entry.name for entry in absent.parent.glob("*")]
    close = difflib.get_close_matches(absent.name, siblings, n=1)
    hint = f" Did you mean {absent.parent / close[0]}?" if close else ""
    return UserError(f"{setting}: {path} does not exist.{hint}")
