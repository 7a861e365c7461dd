"""The engine that samples on an SGLang server, with token ids in and out."""

import asyncio
import base64
import contextlib
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from megarl.checkpoint.model_folder import ModelFolder
from megarl.core.errors import RunError, ServerLost
from megarl.core.records import GroupAddress, Ints, Row, Sampling, TensorSpec
from megarl.core.routes import checked_routes
from megarl.core.sampling_masks import mask_fields
from megarl.engines.interface import EngineSettings, stop_window
from megarl.engines.sglang.attention_ranks import AttentionRanks
from megarl.engines.sglang.client import ServerClient

# SGLang's weights checker would scramble this buffer of M-RoPE, which no weight sync restores.
_NOT_WEIGHTS = ["rotary_emb.axis_map"]
_ADAPTER = "policy"


class SglangEngine:
    """Implements `Engine`. A request that was in flight on a lost server is retried on its replacement."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self._slots = settings, asyncio.Semaphore(settings.concurrency)
        self._has_weights, self._is_released = asyncio.Event(), False
        self._attention_ranks = AttentionRanks(settings.attention_dp)
        self._has_adapter, self._pauses = False, 0
        self.server: ServerClient | None = None

    async def start(self) -> None:
        self.server = ServerClient(self._settings)
        await self.server.wait_until_ready()
        if not self._settings.lora:
            self._has_weights.set()

    async def restart(self, model: ModelFolder) -> None:
        self._is_released = self._has_adapter = False
        self._has_weights.clear()
        await self.stop()
        self.server = ServerClient(replace(self._settings, model=model))
        await self.server.wait_until_ready()

    async def stop(self) -> None:
        if self.server:
            await self.server.stop()

    async def wait_until_lost(self) -> None:
        assert self.server
        raise await asyncio.shield(self.server.lost)

    async def is_lost(self) -> bool:
        return bool(self.server and self.server.lost.done())

    async def prefill(self, prompt_ids: Ints) -> None:
        """Put the prompt in the prefix cache. Samples that arrived together would otherwise each prefill it."""
        await self._generate(prompt_ids.tolist(), starts_group=True, sampling_params={"max_new_tokens": 0})

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        ids: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        routes: list[Ints] = []
        kept: list[list[int]] = []
        kept_logprobs: list[float] = []
        has_stopped, returns_masks = False, self._settings.returns_masks and bool(sampling.top_k)
        # SGLang also stops at the model's own EOS ids. If those are not in `stop_ids`, the response is continued.
        while not has_stopped and len(ids) < sampling.max_new_tokens:
            parameters = _parameters(sampling, seed) | {"max_new_tokens": sampling.max_new_tokens - len(ids)}
            context = prompt_ids.tolist() + ids
            options: dict[str, Any] = {"return_sampling_mask": True} if returns_masks else {}
            if self._settings.returns_routes:
                options |= {"return_routed_experts": True, "routed_experts_start_len": sum(map(len, routes))}
            reply = await self._generate(context, sampling_params=parameters, return_logprob=True, **options)
            meta = reply["meta_info"]
            ids += reply["output_ids"]
            logprobs += [logprob for logprob, *_ in meta["output_token_logprobs"]]
            for span in meta["weight_versions"]:
                versions += [int(span["version"]) if span["version"].isdigit() else 0] * (span["end"] - span["start"])
            if not len(ids) == len(logprobs) == len(versions):
                assert self.server
                raise self.server.process.error("sent tokens without their log-probs or weight versions")
            if returns_masks:
                kept += meta["output_token_sampling_mask"]
                kept_logprobs += meta["output_token_sampling_logprobs"]
            if self._settings.returns_routes:
                routes.append(self._routes(meta, len(prompt_ids) + len(ids) - 1 - sum(map(len, routes))))
            finish = meta["finish_reason"]
            has_stopped = ids[-1] in sampling.stop_ids or isinstance(finish.get("matched"), str)
            if finish["type"] == "length":
                break
        columns = np.array(ids, np.int32), np.array(logprobs, np.float32)
        row = Row(prompt_ids, *columns, not has_stopped, np.array(versions, np.int32))
        if returns_masks:
            row = replace(row, fields=mask_fields(kept, kept_logprobs))
        return replace(row, routes=np.concatenate(routes)) if routes else row

    async def join_group(self, address: GroupAddress, rank: int) -> None:
        await self.post(
            "init_weights_update_group",
            master_address=address.host,
            master_port=address.port,
            rank_offset=rank,
            world_size=address.size,
            group_name=address.name,
            backend=address.backend,
        )

    async def release(self) -> None:
        if self._is_released:
            return
        await self._pause()
        await self.post("release_memory_occupation")
        self._is_released = True
        if not self._settings.gpus and not self._settings.lora:
            await self.scramble()  # On a CPU nothing is freed, which would hide a push that missed a weight.

    async def begin_update(self) -> None:
        await self._pause()
        if self._is_released:
            await self.post("resume_memory_occupation", tags=["weights"])
        if not self._settings.lora:
            await self.post("begin_weight_update")

    async def receive(self, group: str, specs: list[TensorSpec], version: int) -> None:
        names, dtypes, shapes = zip(*((spec.name, spec.dtype, spec.shape) for spec in specs), strict=True)
        body = {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": group}
        try:
            await self._update_weights("distributed", version, **body)
        except RunError as error:
            # A healthy server says this when another one dies in the broadcast, and may say it first.
            if "Failed to receive weights" in str(error).partition("\n")[0]:
                raise ServerLost(str(error)) from error
            raise

    async def load_handles(self, handles: list[str], version: int) -> None:
        await self._update_weights("tensor", version, serialized_named_tensors=handles)

    async def load_adapter(self, folder: Path, version: int) -> None:
        if self._has_adapter:
            await self.post("unload_lora_adapter", lora_name=_ADAPTER)
        self._has_adapter = False
        await self.post("load_lora_adapter", lora_name=_ADAPTER, lora_path=str(folder))
        self._has_adapter = True
        await self.post("update_weight_version", new_version=str(version), abort_all_requests=False)

    async def end_update(self) -> None:
        if not self._settings.lora:
            await self.post("end_weight_update")
        if self._is_released:
            await self.post("resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
            self._is_released = False
        await self.post("flush_cache")
        await self.post("continue_generation", torch_empty_cache=False)
        self._has_weights.set()

    async def checksums(self) -> dict[str, str]:
        ranks = (await self.post("weights_checker", action="checksum", skip_tensor_list=_NOT_WEIGHTS))["ranks"]
        return {f"{name}@{n}": checksum for n, rank in enumerate(ranks) for name, checksum in rank["checksums"].items()}

    async def scramble(self) -> None:
        await self.post("weights_checker", action="reset_tensors", skip_tensor_list=_NOT_WEIGHTS)

    async def post(self, route: str, **body: Any) -> Any:
        """Call one of the server's routes, and return its JSON reply."""
        assert self.server
        return await self.server.post(route, **body)

    def _routes(self, meta: dict[str, Any], tokens: int) -> Ints:
        """Return the routes in a reply, which has a place for the dense layers too."""
        model = self._settings.model.architecture
        assert model.experts and self.server
        shape, count = (tokens, len(model.layers), model.experts.per_token), model.experts.count
        sent = np.frombuffer(base64.b64decode(meta.get("routed_experts") or ""), np.int32)
        if sent.size == math.prod(shape):
            routes = checked_routes(sent.reshape(shape)[:, model.expert_layers], count)
            if routes is not None:
                return routes
        raise self.server.process.error(
            "did not report the experts that it chose, as some of its MoE kernels cannot. Set "
            "rollout.server_args.moe_runner_backend=triton, or train.routing_replay=false"
        )

    async def _pause(self) -> None:
        """Pause generation. `retract` puts running requests back in the queue, so that the cache can be flushed.

        A request keeps the adapter that it began with. With LoRA it is therefore ended, and `generate` continues it.
        """
        self._pauses += 1
        await self.post("pause_generation", mode="abort" if self._settings.lora else "retract")

    async def _update_weights(self, source: str, version: int, **body: Any) -> None:
        options = {"load_format": "flattened_bucket", "weight_version": str(version), "flush_cache": False}
        await self.post(f"update_weights_from_{source}", **body, **options)

    async def _generate(self, input_ids: list[int], starts_group: bool = False, **body: Any) -> Any:
        """Call /generate. If the server is lost, wait until its replacement has weights, and call again."""
        if self._settings.lora:  # Without it, SGLang would silently sample from the base model.
            body["lora_path"] = _ADAPTER
        async with self._slots:
            while True:
                await self._has_weights.wait()
                server, pauses = self.server, self._pauses
                assert server
                with contextlib.suppress(ServerLost), self._attention_ranks.route(input_ids, starts_group) as rank:
                    reply = await server.post("generate", input_ids=input_ids, routed_dp_rank=rank, **body)
                    if (finish := reply["meta_info"]["finish_reason"])["type"] != "abort":
                        return reply
                    if self._settings.lora and pauses != self._pauses:
                        if _can_be_continued(reply, body):
                            return reply
                        continue
                    await server.mark_lost(f"broke off a response ({finish})")
                if self.server is server:
                    self._has_weights.clear()


def _can_be_continued(reply: dict[str, Any], request: dict[str, Any]) -> bool:
    """Return whether a response that a pause cut short has tokens, and all that was asked for with each of them."""
    meta, count = reply["meta_info"], len(reply.get("output_ids") or ())
    counts = [len(meta.get("output_token_logprobs") or ())]
    counts.append(sum(span["end"] - span["start"] for span in meta.get("weight_versions") or ()))
    if request.get("return_sampling_mask"):
        counts.append(len(meta.get("output_token_sampling_mask") or ()))
    return count > 0 and set(counts) == {count} and not request.get("return_routed_experts")


def _parameters(sampling: Sampling, seed: int | None) -> dict[str, Any]:
    """Return SGLang's parameters for one sample. Its `n` is not used, since seeded samples would all be identical."""
    parameters = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "stop_token_ids": list(sampling.stop_ids),
        "ignore_eos": not sampling.stop_ids,
        "sampling_seed": seed,
    }
    if sampling.stop_strings:
        # SGLang searches only as many tokens as a stop string usually takes, and misses one that is spelled in more.
        # A stop regex widens that window to the regex's length. This one does only that, and never matches.
        parameters |= {"stop": list(sampling.stop_strings), "stop_regex": rf"\Z.{{{stop_window(sampling) - 1}}}"}
    return parameters
