"""The contract that both engines meet, checked against transformers. SGLang is the real server."""

import asyncio
import copy
import os
import resource
import shutil
import socket
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Thread

import httpx
import numpy as np
import psutil
import pytest
import torch

from megarl.config.schema import Config, RewardConfig, TeacherConfig
from megarl.core.errors import RunError, UserError
from megarl.core.records import Problem, Row, Sampling, Score, Task, TensorSpec
from megarl.engines.local.cpu_linear import use_cpu_linears
from megarl.engines.local.engine import LocalEngine
from megarl.engines.sglang.engine import SglangEngine
from megarl.engines.weight_group import WeightGroupHost, broadcast
from megarl.envs.environment import Environment
from megarl.launch.preflight import prepare_job
from megarl.rewards.scorer import open_scorer
from megarl.weight_sync.verification import check_restored
from tests.engines.helpers import PROMPT, settings_for, shared_memory_of
from tests.support import oracle
from tests.support.equality import assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import EOS, make_tokenizer

pytestmark = pytest.mark.xdist_group("engines")


def set_variable(name, value, stop):
    os.environ[name] = value


class Harness:
    """An engine on an event loop of its own, beside the transformers model that it must match."""

    def __init__(self, engine, model):
        self.engine, self.model, self.loop = (
            engine,
            oracle.load_hf(model).requires_grad_(False),
            asyncio.new_event_loop(),
        )
        Thread(target=self.loop.run_forever, daemon=True).start()

    def submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def call(self, method, *arguments):
        return self.submit(getattr(self.engine, method)(*arguments)).result()

    def connect(self, ranks=1):
        host = WeightGroupHost("test", 1 + ranks, on_gpu=False)
        joined = self.submit(self.engine.join_group(host.address, 1))
        self.group = host.join()
        joined.result()

    def sample(self, sampling, seeds, prompts=(PROMPT,)):
        async def run():
            return await asyncio.gather(*(self.engine.generate(p, sampling, s) for p in prompts for s in seeds))

        return self.submit(run())

    def change_weights(self):
        for parameter in self.model.parameters():
            parameter.mul_(1 + 0.2 * torch.randn_like(parameter))

    def push(self, rename=lambda name: name, version=1):
        # Experts go one by one, as the trainer sends them. SGLang would skip transformers' stacked tensors.
        weights = list(oracle.per_expert(dict(self.model.named_parameters())).items())
        self.call("begin_update")
        for bucket in (weights[:5], weights[5:]):
            specs = [TensorSpec(rename(name), tuple(tensor.shape), "float32") for name, tensor in bucket]
            received = self.submit(self.engine.receive("test", specs, version))
            broadcast(self.group, torch.cat([tensor.flatten() for _, tensor in bucket]).view(torch.uint8))
            received.result()
        self.call("end_update")

    def gap(self, rows, temperature=1.0):
        expected = [
            oracle.score(self.model, r.prompt_ids.tolist(), r.output_ids.tolist(), temperature)[0] for r in rows
        ]
        return np.abs(np.concatenate(expected) - np.concatenate([row.logprobs for row in rows])).max()


@pytest.fixture(scope="module")
def proxy():
    """Every proxy variable points at this socket, which accepts nothing and so keeps each attempt queued."""
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        for name in ("http_proxy", "all_proxy", "HTTP_PROXY", "ALL_PROXY"):
            patch.setenv(name, f"http://127.0.0.1:{listener.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            patch.delenv(name, raising=False)
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def engines(tiny, tmp_path_factory, proxy):
    model, started = tiny("qwen3", max_position_embeddings=1024), {}
    try:
        for name, kind in (("local", LocalEngine), ("sglang", SglangEngine)):
            started[name] = Harness(kind(settings_for(model, tmp_path_factory.mktemp(name))), model)
            started[name].call("start")
            started[name].connect()
        yield started
    finally:
        for harness in started.values():
            harness.call("stop")


@pytest.fixture(params=["local", "sglang"])
def harness(request, engines):
    return engines[request.param]


@pytest.mark.parametrize("sampling", [Sampling(12), Sampling(12, 0.6, top_p=0.8), Sampling(12, 1.3, top_k=5)])
def test_logprobs_are_after_temperature_and_before_truncation(harness, sampling):
    """The trainer's log-probs are too, so the ratio is 1 before any update."""
    rows = harness.sample(sampling, range(4), [PROMPT, PROMPT[:1], PROMPT[3:20]]).result()
    assert harness.gap(rows, sampling.temperature) < 1e-4
    assert len({tuple(row.output_ids) for row in rows}) == len(rows)
    for row in rows:
        logits = harness.model(torch.tensor(row.input_ids)[None].long()).logits[0, len(row.prompt_ids) - 1 :]
        probabilities = (logits / sampling.temperature).softmax(-1)
        likelier = probabilities > probabilities[range(12), row.output_ids][:, None] + 1e-6
        assert (probabilities * likelier).sum(-1).max() <= sampling.top_p
        assert likelier.sum(-1).max() < (sampling.top_k or np.inf)


def test_a_sampling_mask_holds_the_kept_ids_and_the_logprobs_among_them(harness, monkeypatch):
    monkeypatch.setattr(harness.engine, "_settings", replace(harness.engine._settings, returns_masks=True))
    for row in harness.sample(Sampling(8, 0.7, top_p=0.15, top_k=20), range(3)).result():
        kept = [ids[ids >= 0].tolist() for ids in row.fields["sampling_mask"]]
        expected, _ = oracle.score(harness.model, PROMPT.tolist(), row.output_ids.tolist(), 0.7, kept)
        assert 1 < max(map(len, kept)) < 20 and harness.gap([row], 0.7) < 1e-4
        assert np.abs(expected.numpy() - row.fields["sampling_logprobs"]).max() < 1e-4


def test_a_real_server_as_the_teacher(engines, tiny, tmp_path, monkeypatch):
    teacher = engines["sglang"]
    teacher.model.save_pretrained(tmp_path / "teacher")  # Other tests may have pushed weights.
    monkeypatch.setenv("TEACHER_API_KEY", teacher.engine.server.key)
    settings = {"algorithm.name": "distill", "teacher.url": teacher.engine.server.url, "parallel.tp": 2}
    config = replay_config(tmp_path, tiny(), settings)
    replay(config, 2, partial(set_variable, "TEACHER_API_KEY", teacher.engine.server.key))
    assert_matches_oracle(replace(config, teacher=TeacherConfig(path=str(tmp_path / "teacher"))))

    other = shutil.copytree(tiny(), tmp_path / "other")
    (tokenizer := make_tokenizer()).add_tokens(["<think>"])
    tokenizer.save_pretrained(other)
    with pytest.raises(UserError, match=r"tokenizer is not that of model\.path: id 259"):
        prepare_job(replay_config(tmp_path / "refused", other, settings))
    monkeypatch.setenv("TEACHER_API_KEY", "wrong")
    with pytest.raises(UserError, match=r"401.*Check teacher\.url and TEACHER_API_KEY"):
        prepare_job(config)


def test_greedy_equals_transformers(harness):
    (row,) = harness.sample(Sampling(10, temperature=0), [1]).result()
    expected = harness.model.generate(
        torch.tensor(PROMPT)[None].long(), do_sample=False, min_new_tokens=10, max_new_tokens=10
    )
    assert row.output_ids.tolist() == expected[0, len(PROMPT) :].tolist()


def test_a_seed_decides_a_sample_whatever_it_is_batched_with(harness):
    batched = harness.sample(Sampling(10), range(20)).result()  # More than the engine runs at once.
    (alone,) = harness.sample(Sampling(10), [18]).result()
    assert alone.output_ids.tolist() == batched[18].output_ids.tolist()


def test_both_engines_draw_the_same_tokens(engines):
    engines["local"].model.load_state_dict(engines["sglang"].model.state_dict())
    engines["local"].push()
    local, sglang = (harness.sample(Sampling(10, 0.8), range(4)).result() for harness in engines.values())
    assert [row.output_ids.tolist() for row in local] == [row.output_ids.tolist() for row in sglang]


def test_a_stop_token_ends_the_row_and_is_part_of_it(harness):
    stops = tuple(range(0, 260, 12))
    rows = harness.sample(Sampling(10, stop_ids=stops), range(8), [PROMPT, PROMPT[5:]]).result()
    assert {row.truncated for row in rows} == {True, False}
    for row in rows:
        assert not np.isin(row.output_ids[:-1], stops).any()
        assert len(row.output_ids) == 10 if row.truncated else row.output_ids[-1] in stops
    assert harness.gap(rows) < 1e-4


def test_a_stop_string_of_several_tokens_ends_the_row_and_is_part_of_it(harness):
    tokenizer = make_tokenizer()
    ids = harness.sample(Sampling(200), [3]).result()[0].output_ids.tolist()
    end = next(n for n in range(5, 200) if max(ids[n - 2 : n]) < 94)  # Two printable characters.
    (row,) = harness.sample(Sampling(200, stop_strings=(tokenizer.decode(ids[end - 2 : end]),)), [3]).result()
    assert row.output_ids.tolist() == ids[:end] and not row.truncated and harness.gap([row]) < 1e-4


@pytest.mark.full
def test_a_stop_string_ends_the_row_when_it_is_spelled_in_more_tokens_than_usual(tiny, tmp_path):
    """The string is one token, which the model never samples."""
    model = shutil.copytree(tiny("qwen3", max_position_embeddings=1024), tmp_path / "model")

    async def sample(kind, sampling):
        engine = kind(settings_for(model, tmp_path))
        try:
            await engine.start()
            return await engine.generate(PROMPT, sampling, 3)
        finally:
            await engine.stop()

    tokenizer, ids = make_tokenizer(), asyncio.run(sample(LocalEngine, Sampling(200))).output_ids.tolist()
    end = next(n for n in range(3, 200) if max(ids[n - 3 : n]) < 94)  # Three printable characters.
    tokenizer.add_tokens([stop := tokenizer.decode(ids[end - 3 : end])])
    tokenizer.save_pretrained(model)
    for kind in (LocalEngine, SglangEngine):
        row = asyncio.run(sample(kind, Sampling(200, stop_strings=(stop,))))
        assert row.output_ids.tolist() == ids[:end] and not row.truncated


def test_only_the_stop_ids_that_are_asked_for_end_a_row(harness):
    rows = harness.sample(Sampling(60), range(16)).result()
    seed, ids = next((n, row.output_ids.tolist()) for n, row in enumerate(rows) if EOS in row.output_ids[:-1])
    unused = next(number for number in range(200) if number not in ids)
    for length in (60, ids.index(EOS) + 1):
        (row,) = harness.sample(Sampling(length, stop_ids=(unused,)), [seed]).result()
        assert row.output_ids.tolist() == ids[:length] and row.truncated and harness.gap([row]) < 1e-4


def test_prompts_that_begin_alike_or_contain_each_other(harness):
    prompts = [PROMPT, PROMPT[:7], np.append(PROMPT[:20], PROMPT[:9]), np.append(PROMPT, PROMPT).astype(np.int32)]
    assert harness.gap(harness.sample(Sampling(4), range(2), prompts).result()) < 1e-4


def test_rows_share_their_matmuls_until_they_differ(engines):
    harness, rows_by_token = engines["local"], []
    hook = harness.engine._model.lm_head.register_forward_hook(lambda _, x, __: rows_by_token.append(len(x[0])))
    rows = harness.sample(Sampling(6, top_k=2), range(8)).result()
    hook.remove()
    assert rows_by_token == [len({tuple(row.output_ids[:length]) for row in rows}) for length in range(6)]
    assert rows_by_token[1] < 8 and harness.gap(rows) < 1e-4


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (3, 5), (65, 1)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_large_linear_layer_gives_torchs_result_for_any_number_of_rows(shape, bias):
    layer, inputs = torch.nn.Linear(256, 384, bias).requires_grad_(False), torch.randn(*shape, 256)
    expected = layer(inputs)
    use_cpu_linears(layer)
    torch.testing.assert_close(layer(inputs), expected)


def test_a_turn_that_is_given_up_and_asked_again_has_only_its_own_logprobs(harness):
    abandoned = harness.sample(Sampling(900), [5])
    time.sleep(0.1)
    assert abandoned.cancel()
    harness.change_weights()
    harness.push()
    (row,) = harness.sample(Sampling(20), [5]).result()
    assert len(row.output_ids) == len(row.logprobs) == 20 and harness.gap([row]) < 1e-4


def test_a_real_server_as_the_judge(engines, monkeypatch):
    server = engines["sglang"].engine.server
    monkeypatch.setenv("JUDGE_API_KEY", server.key)

    async def ask():
        url = f"{server.url}/v1/chat/completions"
        async with open_scorer(RewardConfig(name="judge", judge_url=url, judge_max_tokens=8)) as judge:
            return await judge.score(Problem("Capital of France?", "Paris", "s"), "<answer>Paris</answer>")

    with pytest.raises(UserError, match=r"cut off before its verdict|no clear verdict"):  # A random model gives none.
        asyncio.run(ask())


def test_a_row_can_fill_the_models_context(harness):
    (row,) = harness.sample(Sampling(2), [0], [np.arange(1022, dtype=np.int32) % 200]).result()
    assert len(row.output_ids) == 2 and harness.gap([row]) < 1e-4


def test_no_request_meets_the_old_weights_cache(harness):
    harness.call("prefill", PROMPT)
    before = harness.sample(Sampling(6), range(3)).result()
    harness.change_weights()
    harness.push()
    assert harness.gap(harness.sample(Sampling(6), range(3)).result()) < 1e-4 < 0.05 < harness.gap(before)


def test_an_update_under_load_completes(harness):
    running = harness.sample(Sampling(300), range(12))
    time.sleep(0.05)
    assert not running.done()
    harness.change_weights()
    harness.push()
    assert [len(row.output_ids) for row in running.result()] == [300] * 12
    assert harness.gap(harness.sample(Sampling(6), range(3)).result()) < 1e-4


def test_a_name_that_the_server_silently_skips_is_caught(engines):
    harness = engines["sglang"]

    def verify(push):
        before = harness.call("checksums")
        harness.call("scramble")
        push()
        check_restored([before], [harness.call("checksums")])

    with pytest.raises(RunError, match=r"1 of the servers' tensors.*model\.layers\.2\.self_attn\.k_norm\.weight"):
        verify(lambda: harness.push(lambda name: name.replace("2.self_attn.k_norm", "2.self_attn.kn")))
    harness.push()
    verify(harness.push)


def test_a_healthy_engine_is_not_lost(harness):
    watching = harness.submit(harness.engine.wait_until_lost())
    harness.sample(Sampling(2), [0]).result()
    assert harness.call("is_lost") is False and not watching.done()
    watching.cancel()


def test_a_group_finds_its_prompt_cached(engines):
    harness, prompt = engines["sglang"], np.arange(200, 100, -1, dtype=np.int32)
    harness.call("prefill", prompt)
    body = {"input_ids": [prompt.tolist()] * 3, "sampling_params": {"max_new_tokens": 1}}
    replies = harness.submit(harness.engine.post("generate", **body)).result()
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [99] * 3


def test_a_proxy_sees_no_call_to_our_own_servers(engines, proxy):
    assert "http_proxy" in os.environ
    assert len(engines["sglang"].sample(Sampling(2), [0]).result()) == 1
    with pytest.raises(BlockingIOError):
        proxy.accept()


def test_sampled_ids_are_kept_even_where_the_tokenizer_would_split_differently():
    tokenizer = make_tokenizer()
    split = np.array(tokenizer.convert_tokens_to_ids(["a", "b"]))
    assert len(tokenizer.encode("ab")) == 1

    class Scripted:
        async def generate(self, prompt_ids, sampling, seed):
            return Row(prompt_ids, split)

        async def score(self, problem, response, context):
            return Score(float(response == "ab"))

    task = Task(Problem("q", "a", "s"), PROMPT, 0, 1, Sampling(2), 0)
    (group,) = asyncio.run(Environment(Config(), tokenizer, Scripted(), 512).run(task, Scripted()))
    assert group.rows[0].output_ids.tolist() == split.tolist() and group.episodes[0].score.reward == 1


def test_each_token_has_the_logprob_of_the_version_that_it_is_labelled_with(harness):
    harness.push(version=1)
    models, running = {1: copy.deepcopy(harness.model)}, harness.sample(Sampling(700), range(6), [PROMPT, PROMPT[9:]])
    for version in (2, 3):
        harness.change_weights()
        models[version] = copy.deepcopy(harness.model)
        if isinstance(harness.engine, SglangEngine):  # Let the running requests advance on the current weights.
            harness.sample(Sampling(2), [0], [PROMPT[:5]]).result()
        else:
            time.sleep(0.2)
        harness.push(version=version)
    rows = running.result()
    assert any(set(row.versions) == {1, 2, 3} for row in rows)
    for row in rows:
        scores = {v: oracle.score(m, row.prompt_ids.tolist(), row.output_ids.tolist())[0] for v, m in models.items()}
        expected = np.array([scores[version][n] for n, version in enumerate(row.versions)])
        assert len(row.output_ids) == 700 and np.abs(expected - row.logprobs).max() < 2e-4


def test_the_server_refuses_a_weight_update_without_its_key_and_never_shows_it(engines):
    engine = engines["sglang"].engine
    for route in ("begin_weight_update", "update_weights_from_tensor", "generate"):
        assert httpx.post(f"{engine.server.url}/{route}", json={}, trust_env=False).status_code == 401
    shown = [word for child in psutil.Process().children(recursive=True) for word in child.cmdline()]
    assert "api_key" in (log := engine._settings.log.read_text()) and engine.server.key not in " ".join([log, *shown])


@contextmanager
def no_file_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_running_out_of_file_descriptors_is_not_taken_for_a_lost_server(engines, monkeypatch):
    harness = engines["sglang"]
    server = harness.engine.server
    with no_file_descriptors():
        waiting = harness.sample(Sampling(3), [0])
        harness.submit(asyncio.sleep(0.1)).result()  # It has started, with the long timeout.
        monkeypatch.setattr(server, "_settings", replace(server._settings, hang_seconds=2))
        watch = harness.submit(server._watch_for_a_hang())
        error = harness.submit(server.post("flush_cache")).exception()
        assert not watch.done() and watch.cancel()
    assert type(error) is RunError and "Too many open files. Raise `ulimit -Hn`" in str(error)
    assert not server.lost.done() and waiting.exception() is None


def test_a_server_that_is_ready_has_no_file_in_shared_memory_to_leave_behind(engines):
    files = shared_memory_of(engines["sglang"].engine.server)
    assert any(file.name.startswith("sglang_loads_") for file in files) and not any(map(Path.exists, files))
