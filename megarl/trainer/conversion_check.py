"""Checking a converted checkpoint by comparing Megatron's logits with those of transformers."""

import tempfile
from collections.abc import Iterable
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from megarl.checkpoint.loading import load_model
from megarl.checkpoint.model_folder import ModelFolder
from megarl.config.schema import ParallelConfig
from megarl.core.files import read_json_object
from megarl.core.records import Row
from megarl.models.families import known_model_type
from megarl.models.megatron_model import initialize_groups
from megarl.planning.layout import plan_layout
from megarl.trainer.batching.microbatch import pack_rows, upload

_TOKENS = 32


@torch.no_grad()
def logit_difference(megatron: ModelFolder, hf: ModelFolder, rounding: torch.dtype | None) -> float:
    """Return the largest difference between the two folders' logits on random tokens, relative to the largest logit.

    One model is in memory at a time, in float32. Both models' weights are first rounded to the dtype `rounding`, so
    that a change of dtype does not count as a difference.
    """
    ids = np.random.default_rng(0).integers(megatron.architecture.vocabulary, size=_TOKENS + 1)

    def round_in_place(parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters if rounding else ():
            parameter.copy_(parameter.to(rounding))

    with tempfile.TemporaryDirectory() as scratch:
        dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=0, world_size=1)
        layout = plan_layout(ParallelConfig(), megatron.architecture, 1, on_gpu=False)
        initialize_groups(layout, timedelta(minutes=10))
        model = load_model(megatron, layout, torch.float32, torch.device("cpu"))
        round_in_place(model.chunks[0].parameters())
        batch = upload(pack_rows(np.zeros(1, int), [Row(ids[:1], ids[1:])], model, share_prefixes=False), model)
        megatron_logits = model.chunks[0](batch.tokens, None, None, packed_seq_params=batch.attention)
        del model
        dist.destroy_process_group()
    fields = read_json_object(hf.path / "config.json")
    config = AutoConfig.for_model(**fields | {"model_type": known_model_type(fields), "auto_map": {}})
    hf_model = AutoModelForCausalLM.from_pretrained(hf.path, config=config, dtype=torch.float32)
    round_in_place(hf_model.parameters())
    hf_logits = hf_model(batch.tokens).logits
    return float((megatron_logits - hf_logits).abs().max() / hf_logits.abs().max())
