"""What one process holds for the whole of a run: the folder's lock, the log, the terminal and the trackers."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megarl.config.row_sources import describe_source, needs_engines
from megarl.core.records import Event, Metrics, Notice, StepDone
from megarl.core.system.stop import StopRequest
from megarl.launch.resume import with_resume
from megarl.launch.served_base import adapter_notices, serving_base
from megarl.planning.job import Job
from megarl.tracking.logs import output_to
from megarl.tracking.symptoms import symptoms
from megarl.tracking.terminal import Terminal
from megarl.tracking.trackers import Log, trackers

_REMINDER_STEPS = 50  # A warning about the same symptom is repeated only after this many steps.


@contextmanager
def run_session(job: Job, stop: StopRequest, log: str) -> Iterator[tuple[Job, Callable[[Event], None]]]:
    """Lock the run's folder, and yield the job with its checkpoint, and the function that reports events.

    Output goes to the log named `log` within the block. With `run.report`, the HTML report is written if the block ends
    without an error.
    """
    with job.folder.lock(), output_to(job.folder.log(log)) as file, Terminal(file) as terminal:
        reporter = _EventReporter(terminal, stop)
        reporter.report(Notice(_describe_job(job)))
        reporter.report(Notice(f"logs are in {job.folder.log(log).parent}"))
        job = with_resume(job, reporter.report)
        for notice in adapter_notices(job):
            reporter.report(notice)
        resumed_step = job.state.step if job.resume and not job.resume.is_branch else None
        with trackers(job.config, job.folder.path, resumed_step) as opened, serving_base(job, reporter.report):
            reporter.trackers += opened
            if resumed_step:
                reporter.history += [line for line in job.folder.metrics.read() if line["step"] <= job.state.step]
            yield job, reporter.report
            if job.config.run.report:
                reporter.report(_write_report(job))


class _EventReporter:
    """Shows the loop's events on the terminal, sends its metrics to the trackers, and warns of symptoms."""

    def __init__(self, terminal: Terminal, stop: StopRequest) -> None:
        self.trackers: list[Log] = []
        self.history: list[Metrics] = []  # The metrics of every training step so far.
        self._terminal, self._stop = terminal, stop
        self._last_warned: dict[str, int] = {}  # The step at which each symptom was last shown.

    def report(self, event: Event) -> None:
        self._stop.defer_once_running(event)
        self._terminal.show(event)
        if isinstance(event, StepDone):
            self._send_to_trackers(event)
            if "time/step" in event.metrics:  # An evaluation's event has none.
                self._warn_of_symptoms(event)

    def _send_to_trackers(self, event: StepDone) -> None:
        for log_step in list(self.trackers):
            try:
                log_step(event.step, event.metrics)
            except Exception as error:  # A signal can kill a tracker's process, which must not end the run.
                self.trackers.remove(log_step)
                self._terminal.show(Notice(f"a tracker failed and gets no more steps: {error!r}", warning=True))

    def _warn_of_symptoms(self, event: StepDone) -> None:
        self.history.append(event.metrics)
        for name, text in symptoms(self.history).items():
            if event.step - self._last_warned.get(name, -_REMINDER_STEPS) >= _REMINDER_STEPS:
                self._last_warned[name] = event.step
                self._terminal.show(Notice(text, warning=True))


def _describe_job(job: Job) -> str:
    """Return a run's first line of output: the method, the model, the ranks, and where its rows come from."""
    config, details = job.config, [str(job.layout), job.dtype]
    if job.lora:
        details.append(f"LoRA of rank {job.lora.rank}")
    if job.on_gpu:
        details += str(job.kernels), f"micro-batches of up to {job.token_budget.most:,} tokens"
    ranks = f"{job.layout.ranks} {'GPU' if job.on_gpu else 'CPU'} rank(s) ({', '.join(details)})"
    engines = f"{config.rollout.servers} {job.engine} engine(s)"
    if job.placement.server_nodes > 1:
        engines += f" of {job.placement.server_nodes} nodes each"
    if job.placement.is_shared:
        engines += " on the same devices"
    rows = engines if needs_engines(config) else describe_source(config)
    return f"{config.algorithm.name} on {config.model.path}: {ranks}, {rows}"


def _write_report(job: Job) -> Notice:
    """Write the report, and return a notice about it. A failure is only a warning, since the run has finished."""
    try:
        from megarl.tracking.report import write_report

        return Notice(f"the report is in {write_report([job.folder])}")
    except Exception as error:
        traceback.print_exc()  # To the log.
        text = (
            f"no report was written ({type(error).__name__}: {error}). `megarl report {job.folder.path}` tries again."
        )
        return Notice(text, warning=True)
