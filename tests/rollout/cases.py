"""Helpers for the tiny scripted models in tests/cases.

Each has a quirk of real model folders, and always gives the same reply, so the result of a run is known.
"""

import asyncio
import json
from contextlib import chdir

from megarl import load_config
from megarl.config.tasks import task_specs
from megarl.core.task_state import TaskState
from megarl.engines.interface import EngineSettings
from megarl.engines.local.engine import LocalEngine
from megarl.envs.registry import environment_class
from megarl.launch.preflight import prepare_evaluation
from megarl.rewards.scorer import open_scorer
from megarl.rollout.task_data import TaskData
from tests.support.commands import ROOT

CASES = ROOT / "tests/cases"
BOS, END_OF_TEXT, IM_END, RIGHT_ANSWER, NEXT_QUESTION = 3, 0, 2, 293, 294


def task_data(job):
    (spec,) = task_specs(job.config)
    return TaskData(job, spec, job.model.load_tokenizer(), TaskState())


def open_job(folder, *overrides):
    with chdir(folder):
        config = load_config(folder / "run.yaml", ["cluster.gpus_per_node=0", "reward.workers=1", *overrides])
        job = prepare_evaluation(config, None)
        return job, task_data(job)


def first_episode(folder, *overrides):
    """Play the first held-out problem with the real tasks, environment, engine and reward, all in this process."""
    job, tasks = open_job(folder, *overrides)
    config = job.config

    async def play():
        engine = LocalEngine(EngineSettings(job.model, "float32", (), 1, 2048, 4, True, 0, folder, (0, 0), 1, {}, True))
        await engine.start()
        async with open_scorer(config.reward) as scorer:
            kind = environment_class(config.rollout.environment)
            environment = kind(config, tasks.tokenizer, scorer, job.model.architecture.context)
            await environment.check()
            groups = await environment.run(tasks.for_evaluation()[0].prompt, engine)
            await environment.close()
        await engine.stop()
        return groups[0].episodes[0]

    with chdir(folder):
        return asyncio.run(play())


def warnings_of(tasks):
    return [notice.text for notice in tasks.notices(steps=1) if notice.warning]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
