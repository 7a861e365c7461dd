"""The Ray actor that owns the data and the servers. It holds references to rows, never their tokens."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayTaskError

from megarl.core.errors import MegarlError, Preempted, RunError, ServerLost
from megarl.core.files import atomic_write, explain_write_error
from megarl.core.records import DataCursor, GroupAddress, Metrics, Notice, RolloutIndex, Task, TensorSpec
from megarl.core.seeds import seeded_order
from megarl.core.system.processes import never_import_torch
from megarl.core.system.stop import ignore_stop_signals
from megarl.planning.job import Job
from megarl.rollout.data_checks import check_files, check_overlap, sample_rows
from megarl.rollout.driver_env import DriverEnv
from megarl.rollout.group_metadata import build_index
from megarl.rollout.metrics import commonest_failure, evaluation_metrics, training_metrics
from megarl.rollout.saved import group_lines
from megarl.rollout.sources.interface import Evaluation, SourceInfo
from megarl.rollout.tasks import Tasks
from megarl.rollout.worker import GroupSummary, RolloutWorker
from megarl.tracking.samples import write_samples

_CONCURRENT_CALLS = 100_000  # Every rank waits in a call of its own.


@dataclass(frozen=True)
class StoredRollout:
    index: RolloutIndex
    groups: list[Any]  # References, by the index's group number.
    ledger: DataCursor
    metrics: Metrics
    failure: str


class _Sampled(NamedTuple):
    played: list[GroupSummary]
    trained: list[GroupSummary]
    positions: list[int]  # In the stream of prompts.


def start_coordinator(job: Job, nodes: Sequence[Any], name: str | None = None) -> Any:
    """`nodes` has Ray's scheduling strategy for each machine."""
    origin, worker = DriverEnv.here(), ray.remote(RolloutWorker)
    workers = [
        worker.options(num_cpus=0, scheduling_strategy=nodes[seat.node]).remote(job, number, origin)
        for number, seat in enumerate(job.placement.servers)
    ]
    options = {"name": name, "num_cpus": 0, "max_concurrency": _CONCURRENT_CALLS, "scheduling_strategy": nodes[0]}
    return ray.remote(Coordinator).options(**options).remote(job, workers, origin)


class Coordinator:
    def __init__(self, job: Job, workers: list[Any], origin: DriverEnv) -> None:
        origin.enter(job.folder.log("coordinator"), job.machines[0].address, gpus=())
        ignore_stop_signals()
        never_import_torch()
        self._job, self._workers = job, workers
        self._latest: dict[str, tuple[int, asyncio.Future[Any]]] = {}
        self._sampling: dict[int, asyncio.Future[_Sampled]] = {}  # By step.
        self._next_to_sample = job.state.step + 1
        self._one_transfer, self._has_started = asyncio.Lock(), False
        self._interrupted: asyncio.Future[MegarlError] = asyncio.Future()

    async def open(self) -> SourceInfo:
        return await self._once("open", 0, self._open)

    async def workers(self) -> list[Any]:
        return self._workers

    async def wait_for_servers(self) -> None:
        await self._unless_interrupted(self._starting)

    async def rollout(self, step: int) -> StoredRollout:
        self._sample_ahead(step - 1)
        return await self._once("rollout", step, lambda: self._rollout(step))

    async def evaluate(self, step: int) -> Evaluation:
        return await self._once("evaluate", step, self._evaluate)

    async def held_out_groups(self) -> list[list[Any]]:
        """For each held-out problem, references to its groups."""
        by_task = await self._unless_interrupted(asyncio.ensure_future(self._play_each(self._tasks.for_evaluation())))
        return [[summary.stored for summary in groups] for groups in by_task]

    async def each_server(self, method: str, *arguments: Any) -> list[Any]:
        """Waits for all, so that none is still at it when a lost one is dealt with."""
        calls = (worker.engine.remote(method, *arguments) for worker in self._workers)
        results = await asyncio.gather(*calls, return_exceptions=True)
        if errors := [result for result in results if isinstance(result, BaseException)]:
            raise errors[0]
        return results

    async def join_group(self, address: GroupAddress) -> None:
        # Servers take one request at a time. If two stages reached them in different orders, each would
        # wait for a server that waits for the other.
        tp, workers = self._job.placement.server_tp, enumerate(self._workers)
        async with self._one_transfer:
            await asyncio.gather(*(worker.engine.remote("join_group", address, 1 + n * tp) for n, worker in workers))

    async def receive(self, group: str, specs: list[TensorSpec], version: int) -> None:
        async with self._one_transfer:
            await asyncio.gather(*(worker.engine.remote("receive", group, specs, version) for worker in self._workers))

    async def load_handles(self, by_server: list[list[str]], version: int) -> None:
        pairs = zip(self._workers, by_server, strict=True)
        await asyncio.gather(*(worker.engine.remote("load_handles", handles, version) for worker, handles in pairs))

    async def publish(self, version: int) -> None:
        """End a push. All servers hold `version` before any step that needs it is sampled."""
        await self.each_server("end_update")
        if self._job.config.rollout.max_staleness and "rollout" in self._latest:
            self._sample_ahead(version)

    async def start_replacing(self, all_servers: bool) -> None:
        self._start([worker.replace_server.remote(all_servers) for worker in self._workers])

    async def abandon(self) -> None:
        """End the rollout or the evaluation under way, for every rank that waits for it."""
        self._interrupt(Preempted())
        await asyncio.gather(*(worker.abandon.remote() for worker in self._workers))

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop.remote() for worker in self._workers))

    async def _once[T](self, kind: str, step: int, work: Callable[[], Awaitable[T]]) -> T:
        """Every rank asks. The first request starts the work, and all get its result."""
        if kind not in self._latest or self._latest[kind][0] != step:
            self._latest[kind] = step, asyncio.ensure_future(work())
        return await self._unless_interrupted(self._latest[kind][1])

    async def _unless_interrupted[T](self, result: asyncio.Future[T]) -> T:
        interrupted: asyncio.Future[Any] = self._interrupted
        await asyncio.wait([result, interrupted], return_when=asyncio.FIRST_COMPLETED)
        if interrupted.done():
            raise interrupted.result()
        return result.result()

    def _interrupt(self, error: MegarlError) -> None:
        if not self._interrupted.done():
            self._interrupted.set_result(error)

    def _start(self, starts: list[Any]) -> None:
        """Only the trainer can give a new server its weights, so a loss interrupts the ranks that wait here."""

        async def watch(interrupted: asyncio.Future[MegarlError]) -> None:
            try:
                await asyncio.shield(self._starting)
                await asyncio.gather(*(worker.engine.remote("wait_until_lost") for worker in self._workers))
            except RayTaskError as error:
                if isinstance(error.cause, ServerLost) and not interrupted.done():
                    interrupted.set_result(error.cause)

        self._starting = asyncio.gather(*starts)
        if self._has_started:  # The watch on the servers before must not interrupt the wait for these.
            self._interrupted = asyncio.Future()
        self._has_started = True
        if self._job.engine == "sglang":
            self._watching = asyncio.ensure_future(watch(self._interrupted))

    async def _open(self) -> SourceInfo:
        prepared = [worker.prepare.remote() for worker in self._workers]
        self._tasks = Tasks(self._job)
        await asyncio.gather(*prepared)
        notices = self._tasks.notices() + await self._check_data()
        self._start([worker.start.remote(self._tasks.longest_prompt) for worker in self._workers])
        return SourceInfo(self._tasks.steps, notices)

    async def _check_data(self) -> list[Notice]:
        config, train, held_out = self._job.config, self._tasks.train, self._tasks.held_out
        of_sample = self._workers[0].check_rows.remote(sample_rows([train, held_out]))
        of_files = check_files(
            config, [train.problems, held_out.problems], train.unused_fields | held_out.unused_fields
        )
        overlap = check_overlap(config, train.problems, held_out.problems)
        return [*await of_sample, *of_files, *overlap]

    def _sample_ahead(self, version: int) -> None:
        """Step n is trained by version n - 1, so its tokens are never more than `max_staleness` behind."""
        while self._next_to_sample <= min(version + 1 + self._job.config.rollout.max_staleness, self._tasks.steps):
            self._sampling[self._next_to_sample] = asyncio.ensure_future(self._sample_step())
            self._next_to_sample += 1

    async def _rollout(self, step: int) -> StoredRollout:
        config = self._job.config
        summaries, trained, positions = await self._sampling.pop(step)
        ledger = self._tasks.settle(positions)  # The prompts of later steps stay pending in it.
        if config.rollout.shuffle_groups:
            trained = [trained[n] for n in seeded_order(len(trained), config.run.seed, "groups", step)]
        groups = [summary.stored for summary in trained]
        await self._save(step, summaries, groups)
        outcomes = [outcome for summary in summaries for outcome in summary.outcomes]
        metrics = training_metrics(outcomes) | {"data/overlong": self._tasks.train.overlong}
        metrics["time/generating"] = max(await asyncio.gather(*(w.take_seconds.remote() for w in self._workers)))
        for name in dict.fromkeys(name for summary in summaries for name in summary.counts):
            metrics[f"env/{name}"] = sum(summary.counts.get(name, 0) for summary in summaries)
        if config.rollout.dynamic_rounds:
            metrics["rollout/replaced"] = len(summaries) - len(trained)
        if config.rollout.max_staleness and (versions := sum((s.versions for s in trained), Counter[int]())):
            mean = sum(version * tokens for version, tokens in versions.items()) / versions.total()
            metrics |= {"rollout/staleness": step - 1 - mean, "rollout/max_staleness": step - 1 - min(versions)}
        failure = commonest_failure(outcomes)
        return StoredRollout(build_index([s.outline for s in trained if s.outline]), groups, ledger, metrics, failure)

    async def _sample_step(self) -> _Sampled:
        """Sample one step. Dynamic sampling draws again for each group that is not informative."""
        rollout, sampled = self._job.config.rollout, _Sampled([], [], [])
        played, trained, positions = sampled
        for _ in range(1 + rollout.dynamic_rounds):
            tasks, drawn = self._tasks.for_training(rollout.prompts - len(trained))
            positions += drawn
            played += (summaries := await self._play(tasks))
            trained += [s for s in summaries if s.outline and (s.is_informative or not rollout.dynamic_rounds)]
            if len(trained) >= rollout.prompts:
                break
        return sampled

    async def _evaluate(self) -> Evaluation:
        summaries = await self._play(self._tasks.for_evaluation())
        outcomes = [outcome for summary in summaries for outcome in summary.outcomes]
        has_scores = any(outcome.score.reward is not None for outcome in outcomes if not outcome.kind)
        return Evaluation(evaluation_metrics(outcomes), commonest_failure(outcomes), has_scores)

    async def _play(self, tasks: list[Task]) -> list[GroupSummary]:
        """Further groups follow all the first ones."""
        by_task = await self._play_each(tasks)
        return [groups[0] for groups in by_task] + [group for groups in by_task for group in groups[1:]]

    async def _play_each(self, tasks: list[Task]) -> list[list[GroupSummary]]:
        """A task stays on one server, which caches its prompt."""
        count = len(self._workers)
        shares = await asyncio.gather(*(w.run.remote(tasks[n::count]) for n, w in enumerate(self._workers)))
        return [shares[n % count][n // count] for n in range(len(tasks))]

    async def _save(self, step: int, played: list[GroupSummary], groups: list[Any]) -> None:
        """The first group of each kind as samples and, if asked for, all that are trained."""
        folder, episodes = self._job.folder, 0
        firsts = {summary.outcomes[0].kind: summary.stored for summary in reversed(played) if summary.outcomes}
        try:
            write_samples(folder.samples / folder.rollout(step).name, await asyncio.gather(*reversed(firsts.values())))
            if self._job.config.run.save_rollouts:
                folder.rollouts.mkdir(exist_ok=True)
                with atomic_write(folder.rollout(step)) as file:
                    for number, stored in enumerate(groups):
                        group = await stored
                        file.writelines(group_lines(group, number, episodes, step - 1))
                        episodes += len(group.scored)
        except OSError as error:
            raise RunError(explain_write_error(folder.path, error)) from error
