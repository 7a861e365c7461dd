"""What one process holds for the whole of a run: the folder's lock, the log, the terminal and the trackers."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from megarl.config.row_sources import describe_source, needs_engines
from megarl.core.records import Event, Metrics, Notice, StepDone
from megarl.core.system.stop import StopRequest
from megarl.launch.resume import with_resume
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
    with job.folder.lock(), output_to(job.folder.log(log)) as file, Terminal(file) as terminal, ExitStack() as stack:
        logs: list[Log] = []
        history, warned = list[Metrics](), dict[str, int]()

        def report(event: Event) -> None:
            stop.defer_once_running(event)
            terminal.show(event)
            if isinstance(event, StepDone):
                for log_step in list(logs):
                    try:
                        log_step(event.step, event.metrics)
                    except Exception as error:  # A signal can kill a tracker's process, which must not end the run.
                        logs.remove(log_step)
                        terminal.show(Notice(f"a tracker failed and gets no more steps: {error!r}", warning=True))
                if "time/step" in event.metrics:
                    history.append(event.metrics)
                    for name, text in symptoms(history).items():
                        if event.step - warned.get(name, -_REMINDER_STEPS) >= _REMINDER_STEPS:
                            warned[name] = event.step
                            terminal.show(Notice(text, warning=True))

        config = job.config
        engines = f"{config.rollout.servers} {job.engine} engine(s){' on the same devices' * job.placement.is_shared}"
        rows = engines if needs_engines(config) else describe_source(config)
        how = [str(job.layout), job.dtype, *[str(job.kernels)] * job.on_gpu]
        where = f"{job.layout.ranks} {'GPU' if job.on_gpu else 'CPU'} rank(s) ({', '.join(how)})"
        report(Notice(f"{config.algorithm.name} on {config.model.path}: {where}, {rows}"))
        report(Notice(f"logs are in {job.folder.log(log).parent}"))
        job = with_resume(job, report)
        logs += stack.enter_context(trackers(config, job.folder.path, job.state.step or None))
        if job.resume:
            history += [line for line in job.folder.metrics.read() if line["step"] <= job.state.step]
        yield job, report
        if config.run.report:
            report(_write_report(job))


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
