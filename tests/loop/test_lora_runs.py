"""LoRA with the real engines: they sample with the current adapters, and never from the base model."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from megarl.checkpoint.model_folder import open_model
from megarl.checkpoint.peft_files import write_for_engine
from megarl.checkpoint.weights import open_adapter_reader, read_whole
from megarl.core.records import Sampling
from megarl.engines.local.engine import LocalEngine
from megarl.engines.sglang.engine import SglangEngine
from tests.engines.helpers import PROMPT, settings_for
from tests.loop.test_families import assert_sampler_and_trainer_agree
from tests.support import oracle
from tests.support.commands import megarl, write_live_config
from tests.support.tiny import FAMILIES, write_jsonl
from tests.trainer.test_lora import convert, write_peft_adapter

full = pytest.mark.full
ATTENTION = "lora.targets=[q_proj,o_proj]"


@pytest.mark.parametrize(
    ("family", "overrides", "is_merged"),
    [
        ("qwen2", "rollout.engine=sglang parallel.pp=2", False),
        *(
            pytest.param(family, "rollout.engine=sglang", "moe" in family or family == "deepseek_v3", marks=full)
            for family in FAMILIES
        ),
        pytest.param(
            "qwen3", "rollout.engine=sglang rollout.push=shared_memory lora.targets=[v_proj]", False, marks=full
        ),
        pytest.param(
            "qwen3", "rollout.engine=sglang rollout.tp=2 rollout.top_k=30 train.sampling_mask=true", False, marks=full
        ),
        pytest.param("qwen3_moe", f"rollout.engine=sglang parallel.ep=2 {ATTENTION}", False, marks=full),
        pytest.param("glm4_moe", f"rollout.engine=sglang {ATTENTION}", False, marks=full),
        pytest.param(
            "qwen3_5_moe", "rollout.engine=sglang lora.targets=[in_proj_qkv,out_proj,k_proj]", True, marks=full
        ),
        pytest.param("qwen3_moe", "rollout.engine=sglang rollout.push=shared_memory parallel.tp=2", True, marks=full),
        pytest.param("qwen3_5", "rollout.engine=local", False, marks=full),
        pytest.param("deepseek_v3", "rollout.engine=local lora.targets=[kv_b_proj,q_a_proj]", False, marks=full),
        pytest.param("qwen3_moe", "rollout.engine=local parallel.ep=2", True, marks=full),
    ],
)
def test_sampler_and_trainer_agree_across_pushes(family, overrides, is_merged, tiny, tmp_path):
    output = megarl("train", write_live_config(tmp_path, tiny(family)), "lora.rank=4", *overrides.split())
    assert ("with the adapters merged in" in output) == is_merged
    assert_sampler_and_trainer_agree(tmp_path / "run", tiny(family))
    assert not (tmp_path / "run/.served").exists()


@full
@pytest.mark.parametrize("engine", ["local", "sglang"])
def test_a_megatron_base_is_served_and_its_checkpoint_is_evaluated(engine, tiny, tmp_path):
    conf = write_live_config(tmp_path, convert(tiny(), tmp_path / "base", "megatron"))
    held_out = write_jsonl(tmp_path / "eval.jsonl", [{"prompt": p, "answer": 1} for p in ("a", "bb", "ccc")])
    settings = ["lora.rank=4", f"rollout.engine={engine}", f"data.eval={held_out}", "eval.temperature=0"]
    assert "converting the base model" in megarl("train", conf, *settings)
    megarl("eval", conf, *settings, f"model.path={tmp_path}/run/checkpoints/step-000003")
    lines = map(json.loads, (tmp_path / "run/eval/1/responses.jsonl").read_text().splitlines())
    tokenizer = open_model(tiny(), "").load_tokenizer()

    def greedy(folder, prompt):
        ids = tokenizer.encode(prompt)
        output = oracle.load_hf(folder).generate(torch.tensor([ids]), do_sample=False, max_new_tokens=8)
        return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)

    texts = {line["prompt"]: line["responses"][0]["text"] for line in lines}
    assert texts == {prompt: greedy(tmp_path / "run/hf", prompt) for prompt in texts}
    assert texts != {prompt: greedy(tiny(), prompt) for prompt in texts}


@pytest.mark.parametrize("kind", ["local", pytest.param("sglang", marks=full)])
def test_no_request_reaches_the_base_model_and_a_response_goes_on_with_the_new_adapter(kind, tiny, tmp_path):
    base = tiny("qwen3", max_position_embeddings=1024)
    models = [write_peft_adapter(tmp_path / f"peft-{n}", base, r=4, seed=n) for n in (0, 1)]
    folders = [open_model(tmp_path / f"peft-{n}", "") for n in (0, 1)]
    settings = replace(settings_for(base, tmp_path), lora=folders[0].adapter.lora)

    async def push(engine, version):
        folder, served = folders[version % 2], tmp_path / f"served-{version}"
        reader = open_adapter_reader(folder.adapter, folder.architecture)
        served.mkdir()
        write_for_engine(served, folder.architecture, settings.lora, lambda weight: read_whole(reader, weight), kind)
        await engine.begin_update()
        await engine.load_adapter(served, version)
        await engine.end_update()

    async def sample():
        engine = (SglangEngine if kind == "sglang" else LocalEngine)(settings)
        try:
            await engine.start()
            rows = asyncio.gather(*(engine.generate(PROMPT, Sampling(300), seed) for seed in range(3)))
            await asyncio.sleep(0.5)  # Were they not held back, they would have begun.
            for version in range(200):
                await push(engine, version)
                if (await asyncio.wait([rows], timeout=0.2))[0]:
                    break
            return await rows
        finally:
            await engine.stop()

    for row in asyncio.run(sample()):
        with torch.no_grad():
            even, odd = (oracle.score(model, PROMPT.tolist(), row.output_ids.tolist())[0].numpy() for model in models)
        assert len(row.output_ids) == 300 and len(set(row.versions)) > 1
        assert np.abs(np.where(row.versions % 2, odd, even) - row.logprobs).max() < 1e-4
