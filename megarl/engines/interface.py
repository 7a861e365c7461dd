"""The interface of both engines."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from megarl.checkpoint.model_folder import ModelFolder
from megarl.core.records import GroupAddress, Sampling, TensorSpec
from megarl.envs.environment import Sampler


@dataclass(frozen=True)
class EngineSettings:
    model: ModelFolder  # From a Megatron-format folder an engine takes only the shape; weights are pushed.
    dtype: str
    gpus: tuple[str, ...]
    threads: int
    max_length: int  # Of a prompt with its response.
    concurrency: int
    deterministic: bool
    seed: int
    log: Path
    ports: tuple[int, int]
    start_seconds: float
    server_args: dict[str, Any]
    reads_text: bool = False  # Stop strings need the tokenizer.
    tp: int = 1
    is_shared: bool = False  # It takes turns with the trainer.
    quantization: dict[str, Any] | None = None
    hang_seconds: float = 600
    gpu_bytes: int = 0  # Of one GPU. At 0 it is not known, and SGLang sizes its CUDA graphs itself.
    load: int = 0  # Requests that a rollout has under way on this engine.


def stop_window(sampling: Sampling) -> int:
    """Return how many of the last tokens hold any stop string, even one that is spelled byte by byte."""
    # One more, since SentencePiece drops the space that a decoded text starts with.
    return max(len(text.encode()) for text in sampling.stop_strings) + 1


class Engine(Sampler, Protocol):
    async def start(self) -> None:
        """Returns when the engine can sample."""

    async def stop(self) -> None: ...

    async def join_group(self, address: GroupAddress, rank: int) -> None: ...

    async def begin_update(self) -> None:
        """Hold requests back until `end_update`. None of them may then use a cache of the old weights."""

    async def receive(self, group: str, specs: list[TensorSpec], version: int) -> None:
        """Take one flat bucket from the group's broadcast."""

    async def end_update(self) -> None:
        """Requests that were under way go on, on the new weights."""

    async def checksums(self) -> dict[str, str]:
        """Of each tensor, under the engine's own names."""

    async def scramble(self) -> None:
        """Overwrite every weight, so that one which the next push misses shows."""
