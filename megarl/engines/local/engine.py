"""The local engine: it queues requests, and samples them in batches with transformers."""

import asyncio
import math
import random
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from megarl.checkpoint.model_folder import ModelFolder
from megarl.core.errors import RunError
from megarl.core.records import GroupAddress, Ints, Row, Sampling, TensorSpec
from megarl.engines.interface import EngineSettings
from megarl.engines.local import linear_attention
from megarl.engines.local.adapters import attach_adapters
from megarl.engines.local.cpu_linear import use_cpu_linears
from megarl.engines.local.decoding import Request, decode
from megarl.engines.local.forward import ATTENTION, attention
from megarl.engines.weight_group import broadcast, join_group
from megarl.platform.device import tune_cpu

_Waiting = tuple[Request, asyncio.Future[Row]]

# The launcher refuses such a config, so a run never gets this far.
_CANNOT_SHARE = "The local engine cannot share devices with the trainer. Set rollout.engine=sglang."


class LocalEngine:
    """Implements `Engine`, which documents each method."""

    def __init__(self, settings: EngineSettings, is_waiting: Callable[[], bool] | None = None) -> None:
        """While `is_waiting()` is true, a running reward or tool may lead to more requests, and no batch starts."""
        self._settings, self._is_waiting = settings, is_waiting
        # All torch calls run on this thread. That keeps the event loop free, and gives OpenMP a single thread pool.
        # With two pools, its threads would sleep between operations.
        self._thread = ThreadPoolExecutor(1)
        self._queue: deque[_Waiting] = deque()
        self._busy = asyncio.Lock()  # Held by a batch, or by an update.
        self._batches: asyncio.Task[None] | None = None
        self._interrupt, self._version = Event(), 0
        self._groups: dict[str, Any] = {}
        self._adapters: list[RemovableHandle] = []
        self._is_whole = asyncio.Event()  # A base model must not sample without its adapters.
        self._random = random.Random(settings.seed)

    async def start(self) -> None:
        self._model = await self._in_thread(self._load)
        self._tokenizer = self._settings.model.load_tokenizer() if self._settings.reads_text else None
        if not self._settings.lora:
            self._is_whole.set()

    async def restart(self, model: ModelFolder) -> None:
        raise RunError("The local engine runs inside its worker, and cannot be replaced. Run the command again.")

    async def is_lost(self) -> bool:
        return False  # It can only end with its worker.

    async def wait_until_lost(self) -> None:
        await asyncio.Event().wait()

    async def stop(self) -> None:
        for _, future in self._queue:
            future.cancel()
        self._thread.shutdown(wait=False)

    async def prefill(self, prompt_ids: Ints) -> None:
        """Do nothing, since a batch finds its shared prompts itself."""

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        await self._is_whole.wait()
        future: asyncio.Future[Row] = asyncio.get_running_loop().create_future()
        self._queue.append(
            (Request(prompt_ids, sampling, self._random.getrandbits(63) if seed is None else seed), future)
        )
        if self._batches is None or self._batches.done():
            self._batches = asyncio.create_task(self._run_batches())
        return await future

    async def join_group(self, address: GroupAddress, rank: int) -> None:
        self._groups[address.name] = await self._in_thread(join_group, address, rank)

    async def begin_update(self) -> None:
        self._interrupt.set()
        await self._busy.acquire()

    async def receive(self, group: str, specs: list[TensorSpec], version: int) -> None:
        await self._in_thread(self._receive, self._groups[group], specs)
        self._version = version

    async def load_handles(self, handles: list[str], version: int) -> None:
        raise RunError(_CANNOT_SHARE)

    async def load_adapter(self, folder: Path, version: int) -> None:
        assert self._settings.lora
        for handle in self._adapters:
            handle.remove()
        self._adapters = await self._in_thread(attach_adapters, self._model, folder, self._settings.lora.scale)
        self._version = version
        self._is_whole.set()

    async def end_update(self) -> None:
        self._busy.release()

    async def release(self) -> None:
        raise RunError(_CANNOT_SHARE)

    async def checksums(self) -> dict[str, str]:
        weights = self._weights.items()
        return {name: f"{zlib.crc32(weight.data.cpu().view(torch.uint8).numpy()):08x}" for name, weight in weights}

    async def scramble(self) -> None:
        await self._in_thread(lambda: [weight.data.fill_(math.nan) for weight in self._weights.values()])

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        """Every tensor that a checkpoint has: the parameters, and buffers such as the routers' biases."""
        stored = self._model.state_dict()
        return dict(self._model.named_parameters()) | {n: b for n, b in self._model.named_buffers() if n in stored}

    async def _in_thread[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _load(self) -> Any:
        settings = self._settings
        tune_cpu(settings.threads)
        AttentionInterface.register(ATTENTION, attention)
        options = {"dtype": getattr(torch, settings.dtype), "attn_implementation": ATTENTION}
        if settings.model.architecture.experts:
            options["experts_implementation"] = "eager"
        if settings.model.is_megatron:
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(settings.model.path), **options)
        else:
            model = AutoModelForCausalLM.from_pretrained(settings.model.path, **options)
        if settings.gpus:
            torch.cuda.set_device(0)  # The worker sees only its own GPU.
            model.cuda()
        for name, module in model.named_modules():
            if name.endswith(".linear_attn"):
                module.forward = partial(linear_attention.forward, module)
            if (bias := getattr(module, "e_score_correction_bias", None)) is not None:
                bias.data = bias.data.to(torch.float32, copy=True)  # Built from a config, it has the model's dtype.
        for weight in model.parameters():
            weight.data = weight.data.clone()  # Memory-mapped weights are unaligned, which changes rounding.
        if not settings.gpus:
            use_cpu_linears(model)
        return model.eval().requires_grad_(False)

    async def _run_batches(self) -> None:
        while self._queue:
            size = await self._wait_for_all_requests()
            if self._is_waiting:  # Rewards and tools finish in any order, so their requests arrive in any.
                self._queue = deque(sorted(self._queue, key=lambda item: (item[0].prompt_ids.tolist(), item[0].seed)))
            async with self._busy:
                batch = [self._queue.popleft() for _ in range(min(size, self._settings.concurrency))]
                if wanted := [(request, future) for request, future in batch if not future.done()]:
                    await self._run_batch(wanted)

    async def _wait_for_all_requests(self) -> int:
        """Wait until the queue stops growing, and return its length.

        Requests that were made together then share a batch whatever the timing, which makes rounding repeatable.
        """
        size = 0
        while size != len(self._queue):
            size = len(self._queue)
            was_waiting = self._is_waiting and self._is_waiting()
            for _ in range(16):
                await asyncio.sleep(0)
            if was_waiting or (self._is_waiting and self._is_waiting()):
                await asyncio.sleep(0.005)
                size = 0
        return size

    async def _run_batch(self, batch: list[_Waiting]) -> None:
        """Sample a batch. If a weight update interrupts it, the unfinished requests go back to the queue's front."""
        loop, abandoned = asyncio.get_running_loop(), Event()
        self._interrupt = abandoned
        requests, futures = zip(*batch, strict=True)
        asyncio.gather(*futures, return_exceptions=True).add_done_callback(lambda _: abandoned.set())

        def deliver(future: asyncio.Future[Row], row: Row) -> None:
            if not future.done():
                future.set_result(row)

        def run() -> None:
            for number, row in decode(self._model, self._tokenizer, self._settings, requests, self._version, abandoned):
                loop.call_soon_threadsafe(deliver, futures[number], row)

        try:
            await self._in_thread(run)
            self._queue.extendleft(reversed([waiting for waiting in batch if not waiting[1].done()]))
        except Exception as error:
            for future in futures:
                if not future.done():
                    future.set_exception(error)

    def _receive(self, group: Any, specs: list[TensorSpec]) -> None:
        sizes = [math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize for spec in specs]
        flat = torch.empty(sum(sizes), dtype=torch.uint8, device=self._model.device)
        broadcast(group, flat)
        for spec, data in zip(specs, flat.split(sizes), strict=True):
            self._weight(spec.name).copy_(data.view(getattr(torch, spec.dtype)).view(spec.shape))

    def _weight(self, name: str) -> Tensor:
        """Return the parameter, or the view of one, that a Hugging Face checkpoint calls `name`."""
        layer, is_expert, rest = name.partition(".experts.")
        if not is_expert:
            return self._weights[name]
        expert, part, _ = rest.split(".")  # transformers stacks the experts, and joins gate and up.
        stacked = self._model.get_submodule(f"{layer}.experts")
        gate, up = stacked.gate_up_proj[int(expert)].chunk(2)
        weight: Tensor = {"gate_proj": gate, "up_proj": up, "down_proj": stacked.down_proj[int(expert)]}[part]
        return weight
