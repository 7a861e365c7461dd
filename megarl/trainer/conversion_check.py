"""Checks a conversion by its logits: Megatron runs the one format, and transformers the other."""

import tempfile
from collections.abc import Iterable
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from megarl.checkpoint.loading import load_model
from megarl.checkpoint.model_folder import ModelFolder
from megarl.config.schema import ParallelConfig
from megarl.core.records import Row
from megarl.models.megatron_model import initialize_groups
from megarl.planning.layout import plan_layout
from megarl.trainer.batching.microbatch import build_microbatch

_TOKENS = 32


@torch.no_grad()
def logit_difference(megatron: ModelFolder, hf: ModelFolder, rounding: torch.dtype | None) -> float:
    """The largest difference over the largest logit. Holds one model at a time, in float32.

    Both sides' weights are first rounded to `rounding`, so that a change of dtype is not counted.
    """
    ids = np.random.default_rng(0).integers(megatron.architecture.vocabulary, size=_TOKENS + 1)

    def rounded(parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters if rounding else ():
            parameter.copy_(parameter.to(rounding))

    with tempfile.TemporaryDirectory() as scratch:
        dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=0, world_size=1)
        layout = plan_layout(ParallelConfig(), megatron.architecture, 1, on_gpu=False)
        initialize_groups(layout, timedelta(minutes=10))
        model = load_model(megatron, layout, torch.float32, torch.device("cpu"))
        rounded(model.chunks[0].parameters())
        batch = build_microbatch(np.zeros(1, int), [Row(ids[:1], ids[1:])], model, share=False)
        ours = model.chunks[0](batch.tokens, None, None, packed_seq_params=batch.attention)
        del model
        dist.destroy_process_group()
    oracle = AutoModelForCausalLM.from_pretrained(hf.path, dtype=torch.float32)
    rounded(oracle.parameters())
    theirs = oracle(batch.tokens).logits
    return float((ours - theirs).abs().max() / theirs.abs().max())
