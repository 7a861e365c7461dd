"""Times TRL's GRPO steps. peers.py starts this file in an environment that has TRL."""

import json
import random
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class StepTimer(TrainerCallback):
    """Records each step's time and peak memory. TRL calls `reward` when generation ends, which times generation."""

    def __init__(self, new_tokens: int) -> None:
        self.new_tokens = new_tokens
        self.steps: list[dict[str, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.monotonic()

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {self.new_tokens}
        self.sampled = time.monotonic()
        return [random.random() for _ in completion_ids]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        times = {"time/step": time.monotonic() - self.began, "time/generating": self.sampled - self.began}
        peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        self.steps.append({"step": len(self.steps) + 1, **times, "memory/peak_gib": peak_gib})


def main(work_file: Path) -> None:
    """Train on the workload in `work_file`, and write each step's metrics to peer.jsonl beside it."""
    work = json.loads(work_file.read_text())
    settings = {"generation_kwargs": {"min_new_tokens": work["new_tokens"]}} | work["settings"]
    config = GRPOConfig(
        output_dir=str(work_file.parent / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        num_generations=work["samples"],
        max_completion_length=work["new_tokens"],
        per_device_train_batch_size=work["micro_batch"],
        gradient_accumulation_steps=work["prompts"] * work["samples"] // work["micro_batch"],
        learning_rate=work["lr"],
        lr_scheduler_type="constant",
        beta=0.0,
        temperature=1.0,
        max_steps=work["steps"],
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    model = AutoModelForCausalLM.from_pretrained(work["model"], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(work["model"], padding_side="left")
    data, timer = Dataset.from_list([{"prompt": text} for text in work["texts"]]), StepTimer(work["new_tokens"])
    lora = LoraConfig(r=work["lora_rank"], lora_alpha=32, target_modules="all-linear") if work["lora_rank"] else None
    GRPOTrainer(
        model, timer.reward, config, data, processing_class=tokenizer, callbacks=[timer], peft_config=lora
    ).train()
    (work_file.parent / "peer.jsonl").write_text("".join(json.dumps(step) + "\n" for step in timer.steps))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
