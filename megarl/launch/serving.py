"""The work of `megarl serve`: one engine behind OpenAI's chat API, with neither Ray nor a trainer."""

import asyncio
import os
import secrets
import signal
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from megarl.config.row_sources import for_evaluation
from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.records import Notice, Sampling
from megarl.core.system.network import LOOPBACK
from megarl.engines.interface import Engine
from megarl.envs.endpoint.formats import ClientFormat
from megarl.envs.endpoint.protocol import ChatRequest, Choice
from megarl.envs.endpoint.server import Endpoint
from megarl.envs.endpoint.session import Session
from megarl.launch.preflight import prepare_evaluation
from megarl.launch.served_base import adapter_notices
from megarl.launch.served_model import servable
from megarl.planning.job import Job
from megarl.rollout.driver_env import use_interface_of
from megarl.rollout.engine_setup import engine_settings, make_engine
from megarl.rollout.stop_tokens import StopTokens


def serve(config: Config, port: int, api_key: str | None, report: Callable[[Notice], None]) -> None:
    """Serve `model.path` on a loopback port until SIGINT or SIGTERM. With None, any key is accepted."""
    if config.rollout.servers not in ("auto", 1) or config.cluster.nodes > 1:
        raise UserError("megarl serve starts one engine, on this machine. Remove rollout.servers and cluster.nodes.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    use_interface_of(LOOPBACK)
    with tempfile.TemporaryDirectory(prefix="megarl-serve-") as scratch:
        config = for_evaluation(config)
        config = replace(config, run=replace(config.run, dir=scratch), rollout=replace(config.rollout, servers=1))
        job = prepare_evaluation(config, None)
        job.folder.log("sglang-0").parent.mkdir(parents=True, exist_ok=True)
        for notice in adapter_notices(job):
            report(notice)
        with servable(job, report) as (job, adapter):
            asyncio.run(_serve(job, adapter, port, api_key, report))


async def _serve(
    job: Job, adapter: Path | None, port: int, api_key: str | None, report: Callable[[Notice], None]
) -> None:
    serving = asyncio.current_task()
    assert serving
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    context = min(job.config.agent.max_context_tokens or job.model.architecture.context, job.model.architecture.context)
    settings = engine_settings(job, 0, context, reads_text=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(settings.gpus)
    engine, endpoint = make_engine(job, settings, []), Endpoint(job.config.model.path)
    chats = _Chats(job, engine, context)
    try:
        try:
            await endpoint.start(port)
        except OSError as error:
            raise UserError(f"--port {port} cannot be used: {error.strerror}. Choose another, or 0.") from error
        url = endpoint.admit_all(chats.complete, api_key)
        await engine.start()
        if adapter:
            await engine.begin_update()
            await engine.load_adapter(adapter, 0)
            await engine.end_update()
        chats.is_ready.set()
        report(Notice(f"serving {job.config.model.path} at {url}"))
        await engine.wait_until_lost()
    except asyncio.CancelledError:
        pass
    finally:
        await endpoint.stop()
        await engine.stop()


class _Chats:
    """Answers each request on its own. Nothing is trained, so its sampling settings win over the config's."""

    def __init__(self, job: Job, engine: Engine, context: int) -> None:
        tokenizer, rollout = job.model.load_tokenizer(), job.config.rollout
        self._engine, self._context, self._is_deterministic = engine, context, job.deterministic
        self._formats, stop_ids = ClientFormat(job.config, tokenizer), StopTokens(job.config, job.model, tokenizer).chat
        self._defaults = Sampling(
            rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k, stop_ids, tuple(rollout.stop)
        )
        self.is_ready = asyncio.Event()

    async def complete(self, request: ChatRequest) -> list[Choice]:
        await self.is_ready.wait()
        given = {"max_new_tokens": request.token_limit, "temperature": request.temperature, "top_p": request.top_p}
        sampling = replace(self._defaults, **{key: value for key, value in given.items() if value is not None})  # type: ignore[arg-type]
        seed = secrets.randbits(63) if request.seed is None else request.seed
        session = Session(
            self._formats, self._engine, sampling, seed if self._is_deterministic else None, self._context
        )
        return await session.complete(request)
