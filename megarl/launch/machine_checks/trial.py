"""`megarl doctor --run`: training a tiny model through Ray, Megatron and SGLang, and checking each stage."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from safetensors import deserialize

from megarl.checkpoint.hf_index import weight_files
from megarl.core.errors import RunError
from megarl.core.records import Metrics
from megarl.core.system.processes import die_with_parent
from megarl.launch.machine_checks.trial_files import write_trial
from megarl.tracking.logs import tail
from megarl.tracking.run_folder import RunFolder

# The largest `rollout/logprob_gap` that rounding explains: in bfloat16 on GPUs, and in float32 on a CPU.
GPU_GAP, CPU_GAP = 0.05, 0.001
OnStagePassed = Callable[[str, str], None]  # Called with the name of a stage that passed, and what it observed.


class StageFailed(RunError):
    """A stage of the trial gave an error or a wrong result."""

    def __init__(self, stage: str, reason: str) -> None:
        super().__init__(f"The trial failed at stage `{stage}`: {reason}")


def run_trial(on_gpu: bool, on_passed: OnStagePassed) -> None:
    """Run the trial in a temporary folder, which is kept only if the trial fails."""
    folder = Path(tempfile.mkdtemp(prefix="megarl-doctor-"))
    try:
        Trial(folder, on_gpu, on_passed).run()
    except (StageFailed, KeyboardInterrupt) as error:
        raise RunError(f"{str(error) or 'Interrupted.'}\nThe trial's files and logs are kept in {folder}") from None
    shutil.rmtree(folder)


class Trial:
    """Runs `megarl train` twice in `folder`, the second time as a resume, and checks the results."""

    def __init__(self, folder: Path, on_gpu: bool, on_passed: OnStagePassed) -> None:
        self._folder, self._run, self._on_passed = folder, RunFolder(folder / "run"), on_passed
        self._largest_gap = GPU_GAP if on_gpu else CPU_GAP

    def run(self) -> None:
        """Go through every stage, and raise StageFailed at the first that fails."""
        config = write_trial(self._folder)
        if failure := self._train("train", config):
            raise StageFailed(self._unfinished_stage(), failure)
        self._on_passed(
            "start", "Ray, the ranks and the servers started, and the first weight sync passed its checksums"
        )
        lines, trained = self._run.metrics.read(), self._weights()
        self.check_training(lines)
        if not (checkpoint := self._run.checkpoints / "step-000002").is_dir():
            raise StageFailed("save", f"there is no {checkpoint}.")
        self._on_passed("save", "a checkpoint, and the model in Hugging Face format")
        # At a learning rate of 0, the step after the resume must end with the very weights that were saved.
        if failure := self._train("resume", config, "run.steps=3", "optim.lr=0"):
            raise StageFailed("resume", failure)
        self.check_resume(lines, self._run.metrics.read(), self._weights() == trained)

    def check_training(self, lines: list[Metrics]) -> None:
        """Check the metrics of the first two steps: their gradients, and their log-prob gaps."""
        norms = [line.get("train/grad_norm") for line in lines]
        if len(lines) != 2 or not all(norms) or any(line.get("train/skipped") for line in lines):
            raise StageFailed("train", f"two steps should have finite gradients above 0, and the norms are {norms}.")
        first_gap = self._checked_gap("train", lines[0])
        self._on_passed(
            "train", f"2 steps, with gradient norms {norms[0]:.3g} and {norms[1]:.3g}; first gap {first_gap:.1e}"
        )
        self._on_passed(
            "push", f"the servers have the updated weights: a log-prob gap of {self._checked_gap('push', lines[1]):.1e}"
        )

    def check_resume(self, before: list[Metrics], after: list[Metrics], has_same_weights: bool) -> None:
        """Check that the resumed run added one step to the metrics `before`, and loaded the saved weights."""
        if after[:-1] != before or after[-1].get("train/updates") != len(before) + 1:
            raise StageFailed("resume", "the run did not continue from its checkpoint with one more update.")
        if not has_same_weights:
            raise StageFailed("resume", "the weights that it loaded are not those that were saved.")
        gap = self._checked_gap("resume", after[-1])
        self._on_passed("resume", f"continued at step 3 with exactly the saved weights: a log-prob gap of {gap:.1e}")

    def _checked_gap(self, stage: str, line: Metrics) -> float:
        gap = line.get("rollout/logprob_gap")
        if gap is None or gap >= self._largest_gap:
            raise StageFailed(
                stage,
                f"in step {line['step']} the servers' log-probs differ from the trainer's by {gap} on average, "
                f"where rounding explains {self._largest_gap}.",
            )
        return gap

    def _train(self, name: str, config: Path, *overrides: str) -> str | None:
        """Run `megarl train` in a subprocess, and return a description of its failure, or None."""
        log, command = self._folder / f"{name}.log", [sys.executable, "-m", "megarl", "train", str(config), *overrides]
        with log.open("w") as file:
            ended = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, preexec_fn=die_with_parent
            )
        return f"`megarl train` ended with status {ended.returncode}:\n{tail(log, 25)}" if ended.returncode else None

    def _unfinished_stage(self) -> str:
        """Return the stage that a failed `megarl train` had reached, judging by the files that it wrote."""
        if not (self._run.path / "config.yaml").exists():  # It is written once the first push has been verified.
            return "start"
        return "train" if len(self._run.metrics.read()) < 2 else "save"

    def _weights(self) -> dict[str, object]:
        return {name: tensor for file in weight_files(self._run.hf) for name, tensor in deserialize(file.read_bytes())}
