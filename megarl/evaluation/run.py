"""The work of `megarl eval`: sampling and scoring the held-out problems with engines, but no trainer."""

import asyncio
import copy
import json
from collections import Counter
from typing import Any

from megarl.config.schema import Config
from megarl.config.show import public_tree
from megarl.core.errors import RunError
from megarl.core.files import atomic_write, next_numbered, user_path, write_json
from megarl.core.records import Group
from megarl.envs.verification import verdicts_by_response
from megarl.evaluation.scores import Response, benchmark_scores
from megarl.evaluation.voting import read_votes
from megarl.launch.preflight import prepare_evaluation
from megarl.launch.reservation import Reservation, reserve, running_ray
from megarl.launch.served_base import adapter_notices
from megarl.launch.served_model import servable
from megarl.planning.job import Job
from megarl.rollout.metrics import Outcome, evaluation_metrics
from megarl.tracking.logs import output_to
from megarl.tracking.metrics import finite
from megarl.tracking.run_folder import RunFolder

FORMAT_VERSION = 1

type Played = tuple[str, list[Group]]  # The name of a problem's task, and its groups.


def evaluate(config: Config) -> dict[str, Any]:
    """Score `model.path` on `data.eval`, and return the results.

    The results and the responses are also stored in a new numbered folder under `run.dir`/eval.
    """
    config = copy.deepcopy(config)
    RunFolder(user_path(config.run.dir)).check_version()
    folder = next_numbered(user_path(config.run.dir) / "eval")
    config.tools.cache = config.tools.cache or f"{config.run.dir}/tool-cache"
    config.run.dir = str(folder)
    with reserve(config, trains=False) as reservation:
        job = prepare_evaluation(config, reservation.machines)
        with job.folder.lock(), output_to(job.folder.log("launcher")):
            notices, played = _sample(job, reservation)
            responses = asyncio.run(read_votes(config, job.model.load_tokenizer(), played))
    with atomic_write(folder / "responses.jsonl") as file:
        file.writelines(json.dumps(responses_line(groups), default=str) + "\n" for _, groups in played)
    results = _results(config, played, responses, notices)
    write_json(folder / "results.json", results)
    return results


def _results(
    config: Config, played: list[Played], responses: list[list[Response]], notices: list[str]
) -> dict[str, Any]:
    """Return the contents of results.json. `played` and `responses` have an entry for each problem."""
    by_source: dict[str, list[list[Response]]] = {}
    sources = Counter(task for task, _ in {(task, groups[0].problem.source) for task, groups in played})
    for (task, groups), graded in zip(played, responses, strict=True):
        if len(groups[0].scored) == len(graded):  # A failed episode is neither right nor wrong.
            source = groups[0].problem.source
            name = source if not task else task if sources[task] == 1 else f"{task}/{source}"
            by_source.setdefault(name, []).append(graded)
    episodes = [episode for _, groups in played for episode in groups[0].episodes]
    outcomes = [
        Outcome.of(e.score, e.rows, counts=e.counts, task=task) for task, groups in played for e in groups[0].episodes
    ]
    errors = [episode.score.error for episode in episodes if episode.score.reward is None]
    if not by_source:
        raise RunError(f"Every problem has a failed episode: {errors[0]}")
    warnings = list(notices)
    if errors:
        warnings.append(f"{len(errors)} episodes failed, and their problems are left out: {errors[0]}")
    if timeouts := sum(episode.score.status == "timeout" for episode in episodes):
        warnings.append(f"the reward timed out on {timeouts} episodes")
    return {
        "format_version": FORMAT_VERSION,
        "folder": config.run.dir,
        "benchmarks": {
            source: {"problems": len(problems), "scores": benchmark_scores(problems)}
            for source, problems in by_source.items()
        },
        "metrics": finite(evaluation_metrics(outcomes)),
        "warnings": warnings,
        "config": public_tree(config),
    }


def _sample(job: Job, reservation: Reservation) -> tuple[list[str], list[Played]]:
    """Start the engines and play every held-out problem. Return the data's warnings, and each problem's groups."""
    notices = adapter_notices(job)
    with servable(job, notices.append) as (job, adapter), running_ray(job, reservation) as coordinator:
        from megarl.rollout.ray_calls import ray_result

        assert coordinator is not None
        source_info = ray_result(coordinator.open.remote())
        ray_result(coordinator.wait_for_engines.remote())
        if adapter:
            ray_result(coordinator.begin_update.remote())
            ray_result(coordinator.load_adapter.remote(adapter, 0))
            ray_result(coordinator.end_update.remote(0))
        stored = ray_result(coordinator.held_out_groups.remote())
        warnings = [notice.text for notice in notices + source_info.notices if notice.warning]
        return warnings, [(task, ray_result(groups)) for task, groups in stored]


def responses_line(groups: list[Group]) -> dict[str, Any]:
    """Return a problem's line of responses.jsonl. Its first group has the responses, and others may hold critiques."""
    solved = groups[0]
    critiques = {number: verdict.text for number, verdict in verdicts_by_response(groups[1:]).items()}
    return {
        "source": solved.problem.source,
        "prompt": solved.problem.prompt,
        "answer": solved.problem.answer,
        "responses": [
            {"text": e.text, "reward": e.score.reward, "correct": e.score.correct, "critique": critiques.get(number)}
            | ({"transcript": e.transcript} if e.transcript else {})
            for number, e in enumerate(solved.episodes)
        ],
    }
