"""A run's folder: what is where, the lock on it, and setting aside what a resumed run would repeat."""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from megarl.core.errors import UserError
from megarl.core.files import atomic_write, by_step, next_numbered, step_name
from megarl.tracking.metrics import MetricsFile

_HEADER = "# megarl run folder, format version "
FORMAT_VERSION = 1
_UNFINISHED = (
    ".hf.partial", ".hf.old.partial", "..model-files*.partial", "checkpoints/.step-*.partial",
    "snapshots/.step-*.partial", "rollouts/.step-*.partial", "samples/.step-*.partial",
)  # fmt: skip


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def metrics(self) -> MetricsFile:
        return MetricsFile(self.path / "metrics.jsonl")

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def snapshots(self) -> Path:
        return self.path / "snapshots"

    @property
    def rollouts(self) -> Path:
        return self.path / "rollouts"

    @property
    def samples(self) -> Path:
        return self.path / "samples"

    @property
    def hf(self) -> Path:
        return self.path / "hf"

    @property
    def hf_step(self) -> Path:
        """A file that names the step whose weights are in `hf`. An extended run's `hf` is older than its last step."""
        return self.path / ".hf-step"

    @property
    def model_files(self) -> Path:
        """The model's config and tokenizer, for saves and new servers, which must not depend on model.path."""
        return self.path / ".model-files"

    def rollout(self, step: int) -> Path:
        return self.rollouts / f"{step_name(step)}.jsonl"

    def log(self, process: str) -> Path:
        return self.path / "logs" / f"{process}.log"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other runs out. The kernel holds the lock, so it ends with its process, however that ends."""
        logs = self.path / "logs"
        owner = logs / "owner.txt"
        try:
            logs.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path / ".lock").acquire(timeout=2)
        except Timeout as error:
            who = owner.read_text(errors="replace").strip() if owner.exists() else "another process"
            raise UserError(f"run.dir: {self.path} is in use by {who}. Wait, or choose another.") from error
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {self.path}: {error.strerror}.") from error
        with held:
            owner.write_text(f"process {os.getpid()} on {socket.gethostname()}\n")
            yield

    def has_begun(self) -> bool:
        return self._version() is not None

    def config_text(self) -> str:
        """Empty if the file is missing or cannot be read."""
        config = self.path / "config.yaml"
        with suppress(OSError):
            if config.is_file():
                return config.read_text(encoding="utf-8", errors="replace")
        return ""

    def check_version(self) -> None:
        version = self._version()
        if version is not None and version > FORMAT_VERSION:
            raise UserError(
                f"run.dir: {self.path} has format version {version}, and this megarl reads up to "
                f"{FORMAT_VERSION}. Upgrade megarl."
            )

    def rewind(self, step: int | None, config_yaml: str) -> Path | None:
        """Move all that came after the checkpoint of `step`, or all there is, to a new folder and return it."""
        for partial in (path for pattern in _UNFINISHED for path in list(self.path.glob(pattern))):
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
        config, last = self.path / "config.yaml", -1 if step is None else step
        lines, damaged_lines = self.metrics.scan() if self._version() else ([], [])
        later_lines = [line for line in lines if line["step"] > last]
        numbered = [by_step(self.checkpoints), by_step(self.snapshots)]
        numbered += [by_step(self.rollouts, ".jsonl"), by_step(self.samples, ".jsonl")]
        later = [path for entries in numbered for number, path in entries.items() if number > last]
        if self.hf.exists() and (step is None or later or later_lines):
            later.append(self.hf)
        if not self._version():  # Files of these names that megarl did not write.
            later += [path for path in (config, self.path / "metrics.jsonl") if path.exists()]
        aside = None
        if later or later_lines or damaged_lines:
            aside = next_numbered(self.path / "set-aside")
            aside.mkdir(parents=True)
            if later_lines:
                MetricsFile(aside / "metrics.jsonl").rewrite(later_lines)
            if damaged_lines:
                shutil.copyfile(self.path / "metrics.jsonl", aside / "damaged-metrics.jsonl")
            if later_lines and config.exists():
                shutil.copyfile(config, aside / config.name)
            for path in later:
                (aside / path.relative_to(self.path)).parent.mkdir(exist_ok=True)
                shutil.move(path, aside / path.relative_to(self.path))
        with atomic_write(config) as file:
            file.write(f"{_HEADER}{FORMAT_VERSION}\n{config_yaml}")
        self.metrics.rewrite([line for line in lines if line["step"] <= last])
        return aside

    def _version(self) -> int | None:
        """None where no run has started. A run whose config.yaml was edited or lost still has checkpoints."""
        first_line = self.config_text().partition("\n")[0]
        version = first_line.removeprefix(_HEADER)
        if first_line.startswith(_HEADER) and version.isdecimal():
            return int(version)
        return 1 if by_step(self.checkpoints) else None
