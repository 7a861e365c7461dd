"""Run the trainer's GPU tests and its benchmark, and write the results to one JSON file.

It needs Python 3.12, torch, transformers, Triton and pytest, and no network. `make gpu-wheels` gathers the rest.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
_TESTS_SHARE = 0.6  # Of the time limit. The benchmark, which needs the GPU to itself, has the rest.
_MAX_SHARDS = 8
_DESCRIBE = """
import importlib.util, json, platform, torch, transformers
assert importlib.util.find_spec("megatron"), "Run `make gpu-wheels`, and bring .wheels along."
gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
versions = {"python": platform.python_version(), "torch": torch.__version__, "transformers": transformers.__version__}
print(json.dumps({"gpus": gpus, **versions}))
"""


class Child:
    """A Python process and all that it starts, with their output in a log."""

    def __init__(self, arguments: list[str], log: Path, **variables: str) -> None:
        self._log = log
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=os.environ | variables,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def wait(self, deadline: float, good_statuses: tuple[int, ...] = (0,)) -> list[str]:
        """Return what went wrong, if anything."""
        try:
            status = self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return [f"{self._log.stem} ran out of time:\n{self._output()[-3000:]}"]
        return [] if status in good_statuses else [f"{self._log.stem} ended with {status}:\n{self._output()[-3000:]}"]

    def json_lines(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._output().splitlines() if line.startswith('{"')]

    def _output(self) -> str:
        return self._log.read_text(errors="replace")


def use_wheels(wheels: Path, site: Path) -> None:
    """Unpack the wheels onto the import path, since a bare machine may have no pip."""
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(site), os.environ.get("PYTHONPATH")]))


def run_tests(scratch: Path, on_cpu: bool, deadline: float) -> tuple[list[dict[str, Any]], list[str]]:
    """Run the tests in parallel shards, since most of a test's time goes to imports and compiling."""
    shards, lines = min(len(os.sched_getaffinity(0)), _MAX_SHARDS), scratch / "results.jsonl"
    lines.touch()
    command = ["-m", "pytest", "tests/gpu/test_trainer.py", "-m", "not gpu" if on_cpu else "gpu", "--tb=short"]
    command += ["-p", "no:cacheprovider", "-p", "tests.support.result_lines", f"--result-lines={lines}"]
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(
                Child([*command, f"--shard={n}/{shards}", f"--basetemp={scratch}/{n}"], scratch / f"tests-{n}.log")
            )
            for n in range(shards)
        ]
        # pytest's 1 means that a test failed, which its own line says, and its 5 that the shard is empty.
        problems = [problem for child in children for problem in child.wait(deadline, (0, 1, 5))]
        latest = {result["test"]: result for result in map(json.loads, lines.read_text().splitlines())}
        if not latest:
            problems += children[0].wait(deadline, good_statuses=())
    return [latest[name] for name in sorted(latest)], problems


def run_benchmark(scratch: Path, on_cpu: bool, deadline: float) -> tuple[list[dict[str, Any]], list[str]]:
    command = ["tools/benchmarks/trainer.py", *(["--cpu", "--steps=1"] if on_cpu else ["--steps=3"])]
    threads = str(len(os.sched_getaffinity(0)))
    with Child(command, scratch / "benchmark.log", OMP_NUM_THREADS=threads, TMPDIR=str(scratch)) as child:
        problems = child.wait(deadline)
        return child.json_lines(), problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    parser.add_argument("--wheels", type=Path, default=ROOT / ".wheels", help="default: .wheels")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit; default: %(default)s")
    parser.add_argument("--cpu", action="store_true", help="run the same checks' CPU forms")
    arguments, started = parser.parse_args(), time.monotonic()
    limit = 60 * arguments.minutes
    report: dict[str, Any] = {"device": "cpu" if arguments.cpu else "gpu", "problems": []}

    def write() -> None:
        report["seconds"] = round(time.monotonic() - started, 1)
        arguments.out.write_text(json.dumps(report, indent=1) + "\n")

    try:
        write()
    except OSError as error:
        parser.error(f"--out cannot be written: {error}")
    with tempfile.TemporaryDirectory(prefix="megarl-check-") as name:
        scratch = Path(name)
        use_wheels(arguments.wheels, scratch / "site")
        with Child(["-c", _DESCRIBE], scratch / "setup.log") as child:
            report["problems"] += child.wait(started + limit)
            report["machine"] = next(iter(child.json_lines()), {})
        if report["machine"] and not report["machine"]["gpus"] and not arguments.cpu:
            report["problems"].append("torch sees no GPU. --cpu runs the checks' CPU forms.")
        can_run = not report["problems"]
        for part, run, share in (("tests", run_tests, _TESTS_SHARE), ("benchmark", run_benchmark, 1)):
            report[part], problems = run(scratch, arguments.cpu, started + share * limit) if can_run else ([], [])
            report["problems"] += problems
            write()

    failed = [result["test"] for result in report["tests"] if result["outcome"] not in ("passed", "skipped")]
    failed += [result["variant"] for result in report["benchmark"] if "error" in result]
    report["passed"] = not failed and not report["problems"]
    write()
    counts = ", ".join(f"{count} {name}" for name, count in Counter(r["outcome"] for r in report["tests"]).items())
    print(*report["problems"], *(f"failed: {name}" for name in failed), sep="\n")
    print(f"tests: {counts or 'none ran'}; {report['seconds']:.0f} s in all; the report is in {arguments.out}")
    sys.exit(not report["passed"])


if __name__ == "__main__":
    main()
