"""Times GRPO steps on SkyRL's JAX back end, which trains only adapters. peers.py starts this file where SkyRL is.

It calls the back end directly, and samples from the adapters in memory, so SkyRL's server and database cost nothing.
"""

import json
import random
import resource
import sys
import time
from pathlib import Path
from typing import Any

from skyrl.backends.jax import JaxBackendConfig, JaxBackendImpl
from skyrl.tinker import types

POLICY = "policy"


def in_float32(model: Path, folder: Path) -> str:
    """Return a view of the model whose config names float32, since SkyRL computes in the config's dtype."""
    folder.mkdir()
    for path in model.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32", "torch_dtype": "float32"}))
    return str(folder)


def as_inputs(rows: list[list[int]]) -> list[Any]:
    return [types.ModelInput(chunks=[types.EncodedTextChunk(tokens=row)]) for row in rows]


def sample(backend: Any, prompts: list[list[int]], new_tokens: int) -> list[Any]:
    """Return a response of exactly `new_tokens` to each prompt."""
    count = len(prompts)
    batch = types.PreparedSampleBatch(
        all_model_inputs=as_inputs(prompts),
        all_sampling_params=[
            types.SamplingParams(temperature=1.0, max_tokens=new_tokens, seed=random.getrandbits(31)) for _ in prompts
        ],
        all_model_ids=[POLICY] * count,
        all_checkpoint_ids=[POLICY] * count,
        all_checkpoint_paths=[""] * count,
        all_session_ids=[None] * count,
        needs_prompt_logprobs=False,
        request_batch_slices=[("request", POLICY, 0, count, False, 0)],
    )
    responses = backend.sample(batch)["request"].sequences
    assert {len(response.tokens) for response in responses} == {new_tokens}
    return list(responses)


def update(backend: Any, prompts: list[list[int]], responses: list[Any], lr: float) -> None:
    """Take one optimizer step on PPO's loss, with random advantages."""
    count, rows = len(prompts), [prompt + each.tokens for prompt, each in zip(prompts, responses, strict=True)]
    on_prompt, new_tokens = [0.0] * (len(prompts[0]) - 1), len(responses[0].tokens)
    batch = types.PreparedModelPassBatch(
        all_model_inputs=as_inputs([row[:-1] for row in rows]),
        all_targets=[row[1:] for row in rows],
        all_token_weights=[on_prompt + [1.0] * new_tokens] * count,
        all_sampling_logprobs=[on_prompt + response.logprobs for response in responses],
        all_advantages=[on_prompt + [random.gauss()] * new_tokens for _ in rows],
        all_values=[[]] * count,
        all_returns=[[]] * count,
        all_model_ids=[POLICY] * count,
        all_loss_fns=["ppo"] * count,
        all_loss_fn_configs=[None] * count,
        request_batch_slices=[("request", POLICY, 0, count)],
    )
    backend.forward_backward(batch)
    adam = types.AdamParams(learning_rate=lr, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0)
    assert backend.optim_step(POLICY, types.OptimStepInput(adam_params=adam)).metrics["skyrl.ai/grad_norm"] > 0


def main(work_file: Path) -> None:
    """Train on the workload in `work_file`, and write each step's metrics to peer.jsonl beside it."""
    work = json.loads(work_file.read_text())
    rank, count = work["lora_rank"], work["prompts"]
    settings = {"train_micro_batch_size": work["micro_batch"]} | work["settings"]
    config = JaxBackendConfig(max_lora_adapters=2, max_lora_rank=rank, **settings)
    backend = JaxBackendImpl(in_float32(Path(work["model"]), work_file.parent / "model"), config, process_id=0)
    backend.create_model(POLICY, types.LoraConfig(rank=rank, alpha=32, seed=0))
    backend.models[POLICY].loaded_checkpoint_id = POLICY
    steps = []
    for step in range(work["steps"]):
        began, texts = time.monotonic(), work["texts"][step * count : (step + 1) * count]
        prompts = [backend.tokenizer.encode(text) for text in texts for _ in range(work["samples"])]
        responses, sampled = sample(backend, prompts, work["new_tokens"]), time.monotonic()
        update(backend, prompts, responses, work["lr"])
        times = {"time/step": time.monotonic() - began, "time/generating": sampled - began}
        peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        steps.append({"step": step + 1, **times, "memory/peak_gib": peak_gib})
    (work_file.parent / "peer.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
