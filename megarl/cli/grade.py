"""`megarl grade`: scoring responses from a file, to try out a reward without a model."""

import asyncio
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from megarl.config.load import load_reward_config
from megarl.config.schema import RewardConfig
from megarl.core.errors import RunError
from megarl.core.printable import printable
from megarl.core.records import Problem, ReasoningMarkers, RewardContext, Score
from megarl.data.chat_template import reasoning_markers
from megarl.data.problems import read_responses
from megarl.data.reading.readers import data_sources
from megarl.rewards.scorer import open_scorer
from megarl.rewards.terms import TERM_PREFIX
from megarl.tracking.logs import output_to_stderr


def grade(
    file: Annotated[Path, typer.Argument(help='JSON lines of {"response": ..., "answer": ...}.', show_default=False)],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[reward.KEY=VALUE]...", help="Reward settings, such as reward.path=reward.py."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help='Print {"correct", "reward"} for each line.')] = False,
) -> None:
    """Score the responses in a file with a reward.

    The reward is the one that training would use with the same settings. No model is loaded.
    """
    config = load_reward_config(overrides or [])
    sources = data_sources("FILE", str(file))
    ignored: list[str] = []
    cases = [case for source in sources for case in read_responses(source, config.needs_answers, ignored)]
    if ignored:
        print(printable(f"warning: {len(ignored)} rows are graded without their prompt. {ignored[0]}"), file=sys.stderr)
    with output_to_stderr():
        scores = asyncio.run(_score_all(config, cases))
    if as_json:
        for score in scores:
            trouble = {} if score.status == "ok" else {"status": score.status}
            terms = {"terms": {name: score.extras.get(TERM_PREFIX + name) for name in config.terms}}
            line = {"correct": score.correct, "reward": score.reward, **trouble, **(terms if config.terms else {})}
            print(json.dumps(line))
    else:
        statuses, correct = Counter(score.status for score in scores), sum(score.correct for score in scores)
        print(f"{correct} of {len(scores)} correct, {statuses['timeout']} time-outs, {statuses['error']} errors")
    _report_failures(scores)


async def _score_all(config: RewardConfig, cases: list[tuple[Problem, str]]) -> list[Score]:
    markers = reasoning_markers(config, tokenizer=None)
    async with open_scorer(config) as scorer:
        scoring = [scorer.score(problem, response, _context(problem, markers)) for problem, response in cases]
        return await asyncio.gather(*scoring)


def _context(problem: Problem, markers: ReasoningMarkers | None) -> RewardContext:
    """Return what the reward needs to know about a response besides its text: where its reasoning ends."""
    if markers and isinstance(problem.prompt, str):
        markers = markers.after_prompt(problem.prompt)
    return RewardContext(reasoning=markers)


def _report_failures(scores: list[Score]) -> None:
    """Show why the first row failed, if any did, and raise RunError if all did."""
    failures = [(number, score) for number, score in enumerate(scores, 1) if score.status == "error"]
    if not failures:
        return
    number, first = failures[0]
    message = f"The reward failed on {len(failures)} of {len(scores)} rows. On row {number}: {first.error}"
    sys.stdout.flush()
    if len(failures) == len(scores):
        raise RunError(message)
    print(printable(f"warning: {message}"), file=sys.stderr)
