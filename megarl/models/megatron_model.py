"""Building this rank's part of a model, as Megatron GPTModel chunks."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from megarl.models.adapters import WeightAdapters, hook_adapters
from megarl.models.architecture import Architecture
from megarl.models.blocks.interface import FUSED_NORM_KEYS
from megarl.models.kernels import Kernels
from megarl.models.layers import decoder_spec
from megarl.models.layout import Layout
from megarl.models.lora import Lora, adapter_table
from megarl.models.megatron_config import transformer_config
from megarl.models.weight_map import Weight
from megarl.models.weight_table import EMBEDDING, HEAD, weight_table
from megarl.platform.megatron_patches import fuse_gradient_accumulation

# The local spec has a module for each expert; Transformer Engine's grouped matmul numbers its weights.
_EXPERT = re.compile(r"mlp\.experts\.(local_experts\.(?P<local>\d+)\.)?(?P<name>linear_fc\d\.weight)(?P<grouped>\d*)")
_UNFUSED_NORMS = {fused: name for name, fused in FUSED_NORM_KEYS.items()}


@dataclass(frozen=True)
class Model:
    """The part of a model that this rank holds."""

    architecture: Architecture
    layout: Layout
    chunks: list[GPTModel]  # One for each virtual pipeline stage.
    device: torch.device
    kernels: Kernels
    lora: Lora | None = None
    adapters: dict[Weight, WeightAdapters] = field(default_factory=dict)  # By the weight that they change.

    @property
    def config(self) -> TransformerConfig:
        return self.chunks[0].config

    def parameters(self) -> Iterator[tuple[Weight, torch.nn.Parameter]]:
        """Yield what is trained: the adapters, and those of `weights` that are not frozen."""
        for adapters in self.adapters.values():
            yield from adapters.weights()
        for weight, tensor in self.weights():
            if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
                yield weight, tensor

    def tensors(self) -> list[torch.Tensor]:
        """Return all the parameters, trained or frozen, as offloading moves them."""
        return [parameter for chunk in self.chunks for parameter in chunk.parameters()]

    def merged(self, weight: Weight, shard: torch.Tensor) -> torch.Tensor:
        """Return this rank's shard of a weight or, if that has adapters, a copy with them added."""
        return self.adapters[weight].merged(shard.data) if weight in self.adapters else shard.data

    @contextmanager
    def adapters_off(self) -> Iterator[None]:
        """Make the model its base model within the block."""
        try:
            for adapters in self.adapters.values():
                adapters.is_on = False
            yield
        finally:
            for adapters in self.adapters.values():
                adapters.is_on = True

    def weights(self) -> Iterator[tuple[Weight, torch.Tensor]]:
        """Yield this rank's parameters and frozen buffers with their entries in the weight table, in its order.

        With tied weights, the last pipeline stage's copy is also listed as the embedding.
        """
        table = {(weight.layer, weight.expert, weight.name): weight for weight in weight_table(self.architecture)}
        order = {key: position for position, key in enumerate(table)}
        local = [
            (self._table_key(chunk, name), parameter)
            for chunk in self.chunks
            for name, parameter in chunk.named_parameters()
            if not name.startswith("adapters.")
        ]
        buffers = ((self._table_key(chunk, name), b) for chunk in self.chunks for name, b in chunk.named_buffers())
        local += (item for item in buffers if item[0] in table)
        for key, parameter in sorted(local, key=lambda item: order[item[0]]):
            yield table[key], parameter

    def _table_key(self, chunk: GPTModel, name: str) -> tuple[int | None, int | None, str]:
        """Return the layer, expert and name under which the weight table lists a parameter of `chunk`."""
        if not name.startswith("decoder.layers."):
            return None, None, EMBEDDING if name == HEAD and self.architecture.tied else name
        index, _, name = name.removeprefix("decoder.layers.").partition(".")
        layer, expert = chunk.decoder.layers[int(index)], None
        if found := _EXPERT.fullmatch(name):
            name, expert = found["name"], layer.mlp.local_expert_indices[int(found["local"] or found["grouped"])]
        name = _UNFUSED_NORMS.get(name, name)
        return layer.layer_number - 1, expert, name


def initialize_groups(layout: Layout, timeout: timedelta) -> None:
    """Create Megatron's process groups for a layout. Every rank must call this."""
    parallel_state.initialize_model_parallel(
        layout.tp,
        layout.pp,
        layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=timeout / timedelta(minutes=1),
    )
    # The model uses no random numbers, but activation checkpointing saves and restores this RNG state.
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def build_model(
    architecture: Architecture,
    layout: Layout,
    dtype: torch.dtype,
    device: torch.device,
    recompute: bool,
    kernels: Kernels,
) -> Model:
    """Build this rank's chunks with uninitialized weights. `checkpoint.loading.load_model` fills them."""
    config = transformer_config(architecture, layout, dtype, recompute, kernels)
    fuse_gradient_accumulation(device.type == "cuda")
    chunks = [
        GPTModel(
            config,
            decoder_spec(architecture, config, kernels, stage),
            vocab_size=math.ceil(architecture.vocabulary / layout.tp) * layout.tp,
            max_sequence_length=architecture.context,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=architecture.tied,
            position_embedding_type="none",  # TreeAttention applies RoPE; see rope.py.
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            vp_stage=stage,
        ).to(device)
        for stage in (range(layout.vpp) if layout.vpp > 1 else [None])
    ]
    if kernels.fused_accumulation and architecture.tied and layout.pp == 1:
        # Megatron would pass a tied weight's two gradients through autograd. megarl's head adds its own directly.
        chunks[0].shared_embedding_or_output_weight().zero_out_wgrad = False
    if architecture.value_head and chunks[-1].post_process:
        chunks[-1].output_layer = torch.nn.Linear(architecture.hidden, 1, bias=False, device=device, dtype=dtype)
    return Model(architecture, layout, chunks, device, kernels)


def with_adapters(model: Model, lora: Lora) -> Model:
    """Freeze the model but for any value head, and return it with adapters, whose factors are all 0."""
    table, local = adapter_table(model.architecture, lora), list(model.weights())
    for weight, shard in local:
        shard.requires_grad_(model.architecture.value_head and weight.name == HEAD)
    adapters = {
        shard: WeightAdapters(weight, shard, table[weight], lora.scale, model.layout.sequence_parallel)
        for weight, shard in local
        if weight in table
    }
    for chunk in model.chunks:
        by_layer = {part: [adapters[p] for p in part.parameters(False) if p in adapters] for part in chunk.modules()}
        chunk.adapters = torch.nn.ModuleList(each for own in by_layer.values() for each in own)
        for layer, own in by_layer.items():
            if own:
                hook_adapters(layer, own)
        if chunk.pre_process and model.config.recompute_granularity:
            # A recomputed layer has a backward pass only if its input needs a gradient.
            chunk.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))
    return replace(model, lora=lora, adapters={each.base: each for each in adapters.values()})
