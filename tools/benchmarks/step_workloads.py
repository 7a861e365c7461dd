"""The work of the whole-step benchmarks, which megarl and its peers all train on."""

import random
from typing import Any

from megarl.checkpoint.model_folder import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP_STEPS = 1  # Untimed on every side, since a first step compiles and grows the heap.
# micro_batch is the number of rows in each of a peer's backward passes, which comes to 1,100 to 1,700 tokens.
WORKLOADS = {
    "short": {"prompts": 8, "prompt_tokens": 64, "new_tokens": 32, "micro_batch": 16},
    "long": {"prompts": 2, "prompt_tokens": 384, "new_tokens": 32, "micro_batch": 4},
    "unshared": {"prompts": 1, "prompt_tokens": 16, "new_tokens": 256, "micro_batch": 4},
    "lora": {"prompts": 8, "prompt_tokens": 64, "new_tokens": 32, "micro_batch": 16, "lora_rank": 16},
}


def make_workload(shape: dict[str, int], steps: int) -> dict[str, Any]:
    """Return the settings that every side trains with, and prompts of exactly the workload's length."""
    model = open_model(MODEL, "the benchmark's model")
    tokenizer, rng, texts = model.load_tokenizer(), random.Random(0), []
    for _ in range(steps * shape["prompts"]):
        questions = " ".join(f"What is {rng.randint(10, 99)} + {rng.randint(10, 99)}?" for _ in range(64))
        texts.append(tokenizer.decode(tokenizer.encode(questions)[: shape["prompt_tokens"]]))
        assert len(tokenizer.encode(texts[-1])) == shape["prompt_tokens"]
    return {
        "lora_rank": None,
        **shape,
        "model": str(model.path),
        "texts": texts,
        "samples": 8,
        "lr": 2e-5,
        "steps": steps,
    }
