"""The process behind a call of `megarl.train` or `megarl.evaluate`: `python -m megarl.api.process REQUEST OUTCOME`."""

import pickle
import sys
from pathlib import Path

from megarl.cli.evaluate import run_evaluation
from megarl.cli.train import run_training
from megarl.core.errors import MegarlError
from megarl.core.system.processes import die_with_parent


def main(request: Path, outcome: Path) -> None:
    """Run the pickled command, and write its result or its error."""
    die_with_parent()
    command, config = pickle.loads(request.read_bytes())
    result: object
    try:
        result = (run_training if command == "train" else run_evaluation)(config)
    except MegarlError as error:
        result = error
    outcome.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
