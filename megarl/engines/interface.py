"""The interface that both inference engines implement, and the settings that they start with."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from megarl.checkpoint.model_folder import ModelFolder
from megarl.core.errors import MegarlError
from megarl.core.records import GroupAddress, Sampling, TensorSpec
from megarl.envs.environment import Sampler
from megarl.models.lora import Lora


@dataclass(frozen=True)
class EngineSettings:
    """Everything that one engine needs to start."""

    model: ModelFolder  # From a Megatron-format folder only the config is read. The trainer pushes the weights.
    dtype: str
    gpus: tuple[str, ...]  # Entries of CUDA_VISIBLE_DEVICES. Empty on a CPU.
    threads: int
    max_length: int  # The most tokens in a prompt and its response together.
    concurrency: int  # The most requests in flight at once.
    deterministic: bool  # Honour each request's seed.
    seed: int
    log: Path
    ports: tuple[int, int]  # SGLang's HTTP port, and the port at which its ranks meet.
    start_seconds: float  # The timeout for starting a server.
    server_args: dict[str, Any]  # The user's SGLang flags, which override megarl's.
    reads_text: bool = False  # Load the tokenizer, which stop strings need.
    tp: int = 1
    is_shared: bool = False  # The engine takes turns with the trainer on the same devices.
    quantization: dict[str, Any] | None = None  # The `quantization_config` of an FP8 server.
    hang_seconds: float = 600  # A server that does not answer for this long is lost.
    gpu_bytes: int = 0  # The memory of one GPU. With 0 it is unknown, and SGLang sizes its CUDA graphs itself.
    capability: tuple[int, int] = (0, 0)  # The GPUs' CUDA compute capability.
    load: int = 0  # The number of requests that a rollout is expected to have in flight on this engine.
    ep: int = 1
    attention_dp: int = 1
    returns_routes: bool = False  # Each row has the experts that its tokens went through.
    returns_masks: bool = False  # Each row that is sampled with a top-k has the fields of `core.sampling_masks`.
    lora: Lora | None = None  # With this, `model` is a base, and nothing is sampled until it has been given adapters.
    addresses: tuple[str, ...] = ()  # The IP address of each of the server's nodes.
    node_rank: int = 0  # Which of those nodes these settings are for.
    # Runs the server's processes on another node until they end, and returns why they did. Cancelling it kills them.
    run_follower: Callable[["EngineSettings"], Coroutine[Any, Any, MegarlError]] | None = None

    @property
    def spans_nodes(self) -> bool:
        return len(self.addresses) > 1


class Engine(Sampler, Protocol):
    """Samples from the policy, and takes new weights from the trainer.

    A weight update is `begin_update`, then `receive` or `load_handles` for each bucket, then `end_update`. With
    LoRA, one `load_adapter` takes the buckets' place.
    """

    async def start(self) -> None:
        """Load the model, and return once the engine can sample."""

    async def restart(self, model: ModelFolder) -> None:
        """Replace the server with one that has `model`'s shape. Requests wait until it has had a weight update."""

    async def stop(self) -> None:
        """Shut the engine down."""

    async def is_lost(self) -> bool:
        """Return whether the server has died or hangs."""

    async def wait_until_lost(self) -> None:
        """Wait for the server to die or hang, and then raise ServerLost. This never returns."""

    async def join_group(self, address: GroupAddress, rank: int) -> None:
        """Join the process group that weights are broadcast over. The engine's TP ranks count up from `rank`."""

    async def begin_update(self) -> None:
        """Pause generation until `end_update`. No request uses KV cache from the old weights afterwards."""

    async def receive(self, group: str, specs: list[TensorSpec], version: int) -> None:
        """Receive one flat bucket from the named group's broadcast, and load its tensors."""

    async def load_handles(self, handles: list[str], version: int) -> None:
        """Load weights from shared memory, given a handle to a flat buffer for each of the engine's TP ranks."""

    async def load_adapter(self, folder: Path, version: int) -> None:
        """Replace the adapters with those that `peft_files.write_for_engine` has put into a folder."""

    async def end_update(self) -> None:
        """Resume generation. Requests that were in flight continue from their tokens, on the new weights."""

    async def release(self) -> None:
        """Free the weights and the KV cache, so that the trainer can use the device until the next update."""

    async def checksums(self) -> dict[str, str]:
        """Return a checksum of each weight, under the engine's own names."""

    async def scramble(self) -> None:
        """Overwrite every weight with noise, so that the checksums show any that the next update misses."""


def stop_window(sampling: Sampling) -> int:
    """Return how many of the last tokens to search for a stop string, which may be spelled one byte per token."""
    # One more, since SentencePiece drops the space that a decoded text starts with.
    return max(len(text.encode()) for text in sampling.stop_strings) + 1
