"""The ways a command ends early. Each is shown as a message, without a traceback."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class MegarlError(Exception):
    exit_status = 1
    is_on_all_ranks = False  # Only then can the ranks still do something together, such as saving.


class UserError(MegarlError):
    """A setting or an input file is wrong. The message names the cause and the fix."""

    exit_status = 2


class RunError(MegarlError):
    """The run cannot go on, for a known cause that is not a mistake in its settings."""


class ServerLost(RunError):
    """An SGLang server died or hangs. The run can go on with another."""


class ProcessDied(RunError):
    """A process of the run ended without a word."""


class ServiceError(RunError):
    """A service that an episode needs is down. The episode fails: it is counted, and is in no statistic."""


class ToolError(Exception):
    """A tool cannot do what the model asked. The message goes to the model, and the episode goes on."""


class Preempted(MegarlError):
    """A signal asked the run to stop. The status is EX_TEMPFAIL: run the same command again."""

    exit_status = 75

    def __str__(self) -> str:
        return "Stopped by a signal. The same command resumes from the newest checkpoint."


def nearest(word: object, choices: Iterable[object]) -> str:
    """The choice that is spelled most like `word`."""
    return difflib.get_close_matches(str(word), [str(choice) for choice in choices], n=1, cutoff=0)[0]


def missing_path(setting: str, path: str | Path) -> UserError:
    """The error for a path that does not exist, with the likeliest one that does."""
    absent = Path(path)
    while not absent.parent.exists():
        absent = absent.parent
    siblings = [entry.name for entry in absent.parent.glob("*")]
    close = difflib.get_close_matches(absent.name, siblings, n=1)
    hint = f" Did you mean {absent.parent / close[0]}?" if close else ""
    return UserError(f"{setting}: {path} does not exist.{hint}")
