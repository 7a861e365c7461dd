"""The layout of a run's folder, its lock, and rewinding it to a checkpoint when a run resumes."""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from megarl.core.errors import UserError
from megarl.core.files import atomic_write, by_step, check_format_version, next_numbered, step_name
from megarl.tracking.metrics import MetricsFile

_HEADER = "# megarl run folder, format version "
FORMAT_VERSION = 1
_UNFINISHED = (
    ".hf.partial", ".hf.old.partial", "..model-files*.partial", "checkpoints/.step-*.partial",
    "snapshots/.step-*.partial", "rollouts/.step-*.partial", "samples/.step-*.partial", ".adapter*.partial",
)  # fmt: skip


@dataclass(frozen=True)
class RunFolder:
    """The folder that `run.dir` names. Its properties give the paths of what a run stores there."""

    path: Path

    @property
    def metrics(self) -> MetricsFile:
        return MetricsFile(self.path / "metrics.jsonl")

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def snapshots(self) -> Path:
        """The Hugging Face exports of intermediate steps, which `checkpoint.hf_every` asks for."""
        return self.path / "snapshots"

    @property
    def rollouts(self) -> Path:
        return self.path / "rollouts"

    @property
    def samples(self) -> Path:
        """A few episodes of each step as text, for people and for the report."""
        return self.path / "samples"

    @property
    def hf(self) -> Path:
        """The final model, in Hugging Face format."""
        return self.path / "hf"

    @property
    def adapter(self) -> Path:
        """A LoRA run's final adapters, as a PEFT folder."""
        return self.path / "adapter"

    @property
    def served_adapters(self) -> Path:
        """The folder through which a LoRA run's adapters reach the engines."""
        return self.path / ".served" / "adapters"

    @property
    def served_base(self) -> Path:
        """A LoRA run's base model in Hugging Face format, if the engines cannot load the original."""
        return self.path / ".served" / "base"

    @property
    def hf_step(self) -> Path:
        """The file that records which step's weights are in `hf`. They lag behind while a finished run is extended."""
        return self.path / ".hf-step"

    @property
    def model_files(self) -> Path:
        """A copy of the model's config and tokenizer, so that saves and new servers do not depend on model.path."""
        return self.path / ".model-files"

    def rollout(self, step: int, file_format: str = "jsonl") -> Path:
        """Return the path of a step's saved rollout."""
        return self.rollouts / f"{step_name(step)}.{file_format}"

    def log(self, process: str) -> Path:
        """Return the path of a process's log, given a name such as `rank-0`."""
        return self.path / "logs" / f"{process}.log"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the folder's lock within the block, or raise UserError if another run holds it.

        The kernel releases the lock when its process ends, even by SIGKILL.
        """
        logs = self.path / "logs"
        owner = logs / "owner.txt"
        try:
            logs.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path / ".lock").acquire(timeout=2)
        except Timeout as error:
            who = owner.read_text(errors="replace").strip() if owner.exists() else "another process"
            raise UserError(f"run.dir: {self.path} is in use by {who}. Wait, or set another run.dir.") from error
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {self.path}: {error.strerror}.") from error
        with held:
            owner.write_text(f"process {os.getpid()} on {socket.gethostname()}\n")
            yield

    def has_begun(self) -> bool:
        """Return whether a run has ever started in this folder."""
        return self._version() is not None

    def config_text(self) -> str:
        """Return the text of config.yaml, or an empty string if it is missing or unreadable."""
        config = self.path / "config.yaml"
        with suppress(OSError):
            if config.is_file():
                return config.read_text(encoding="utf-8", errors="replace")
        return ""

    def check_version(self, setting: str = "run.dir") -> None:
        """Raise UserError if a newer megarl wrote this folder. `setting` is where the user named the folder."""
        if (version := self._version()) is not None:
            check_format_version(f"{setting}: {self.path}", version, FORMAT_VERSION)

    def rewind(self, step: int | None, config_yaml: str) -> Path | None:
        """Prepare the folder to continue from the checkpoint of `step`, or from scratch if `step` is None.

        Everything that later steps wrote moves to a new folder under `set-aside/`, which is returned. The result is
        None if there was nothing to move. Incomplete files are deleted, and config.yaml is rewritten.
        """
        for partial in (path for pattern in _UNFINISHED for path in list(self.path.glob(pattern))):
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
        config, last = self.path / "config.yaml", -1 if step is None else step
        lines, damaged_lines = self.metrics.scan() if self._version() else ([], [])
        later_lines = [line for line in lines if line["step"] > last]
        numbered = [by_step(self.checkpoints), by_step(self.snapshots), by_step(self.samples, ".jsonl")]
        numbered += [by_step(self.rollouts, suffix) for suffix in (".jsonl", ".parquet")]
        later = [path for entries in numbered for number, path in entries.items() if number > last]
        if step is None or later or later_lines:
            later += [path for path in (self.hf, self.adapter) if path.exists()]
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
        """Return the folder's format version, or None if no run has started in it.

        A folder with checkpoints counts as version 1 even if its config.yaml was edited or lost.
        """
        first_line = self.config_text().partition("\n")[0]
        version = first_line.removeprefix(_HEADER)
        if first_line.startswith(_HEADER) and version.isdecimal():
            return int(version)
        return 1 if by_step(self.checkpoints) else None
