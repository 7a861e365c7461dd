"""What the leading process holds for the length of a run: the lock, the log and the terminal."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from megarl.core.records import Event, Metrics, Notice, StepDone
from megarl.core.system.stop import StopRequest
from megarl.launch.resume import with_resume
from megarl.planning.job import Job
from megarl.tracking.logs import output_to
from megarl.tracking.symptoms import symptoms
from megarl.tracking.terminal import Terminal
from megarl.tracking.trackers import Log, trackers

_REMINDER_STEPS = 50


@contextmanager
def run_session(job: Job, stop: StopRequest, log: str) -> Iterator[tuple[Job, Callable[[Event], None]]]:
    """Gives the job with its checkpoint, if it has one, and the function that shows events."""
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
                    except Exception as error:  # Its process can die, as by a scheduler's signal. The run must not.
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
        rows = f"replay of {config.rollout.replay}" if config.rollout.replay else engines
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
    """The run has finished, and no failure here may say otherwise."""
    try:
        from megarl.tracking.report import write_report

        return Notice(f"the report is in {write_report([job.folder])}")
    except Exception as error:
        traceback.print_exc()  # To the log.
        text = (
            f"no report was written ({type(error).__name__}: {error}). `megarl report {job.folder.path}` tries again."
        )
        return Notice(text, warning=True)
