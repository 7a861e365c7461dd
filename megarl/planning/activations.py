"""Estimating the activation memory of one rank, on Megatron's local layers. Imports no torch.

A forward pass saves some tensors for the backward pass. Beyond those, a rank works on one thing at a time: attention,
an MLP, the head or the embedding. Its peak is the saved tensors plus the largest of these. Each block estimates its
own share (`Block.activation_bytes`), and this module adds them up.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from megarl.config.schema import Config
from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.interface import Workload
from megarl.models.layout import Layout
from megarl.planning.batch_shapes import BatchShape, fullest_batches
from megarl.planning.hardware import HEAD_BLOCK_ELEMENTS, head_chunk
from megarl.planning.scoring_models import scoring_model_specs

_LOSS_BYTES = 256  # For each slot of [rows, longest response]: an objective's intermediate values and gradients.
_PADDING_BYTES = 4096  # For each weight: the padding in Megatron's buffers, and the allocator's rounding.
_MOST_LAYER_WEIGHTS = 13  # In any family, without the experts.


@dataclass(frozen=True)
class Activations:
    """A rank's activation memory, in bytes."""

    training: int  # The peak of a pass with gradients.
    scoring: dict[str, int]  # The peak of each frozen model's pass, by that model's name.
    idle: int  # What stays allocated between passes.


def activation_bytes(
    config: Config, model: Architecture, layout: Layout, value_bytes: int, stage: int, row: int, expert_load: float = 1
) -> Activations:
    """Return the activation memory on pipeline rank `stage`, for rows of up to `row` tokens.

    `expert_load` is the number of tokens that this rank's experts get, divided by an even share.
    """
    shapes = fullest_batches(config, layout, row)

    def batches_of(model: Architecture, layout: Layout) -> list[_MicroBatchMemory]:
        return [_MicroBatchMemory(config, model, layout, value_bytes, stage, shape, expert_load) for shape in shapes]

    batches, in_flight = batches_of(model, layout), _microbatches_in_flight(layout, stage)
    specs = scoring_model_specs(config, model, layout)
    frozen = {spec.name: batches_of(spec.architecture, spec.layout) for spec in specs}
    all_models = [batches] * _count_learners(config) + list(frozen.values())
    idle = max(map(_idle_bytes, zip(*all_models, strict=True))) + padding_bytes(config, model, layout, stage)
    # In a pipeline, the other micro-batches in flight may be larger than the current one.
    waiting = max(batch.saved() for batch in batches) * (in_flight - 1)

    def inputs(batches: list[_MicroBatchMemory]) -> float:
        return max(batch.inputs() for batch in batches) * (in_flight + 1)

    def scoring(batches: list[_MicroBatchMemory]) -> int:
        return math.ceil(idle + inputs(batches) + max(batch.scoring() for batch in batches))

    working = max(batch.saved() + batch.training() for batch in batches)
    return Activations(
        training=math.ceil(idle + inputs(batches) + waiting + working),
        scoring={name: scoring(own_batches) for name, own_batches in frozen.items()},
        idle=math.ceil(idle),
    )


def padding_bytes(config: Config, model: Architecture, layout: Layout, stage: int) -> int:
    """Return an upper bound on the padding around all the weights of pipeline rank `stage`."""
    specs = scoring_model_specs(config, model, layout)
    frozen = sum(_count_weights(spec.architecture, spec.layout, stage) for spec in specs)
    return (_count_learners(config) * _count_weights(model, layout, stage) + frozen) * _PADDING_BYTES


def _count_weights(model: Architecture, layout: Layout, stage: int) -> int:
    weights = 3  # Those outside the layers.
    for chunk in _layers_by_chunk(model, layout, stage):
        for layer, count in chunk.items():
            weights += count * (_MOST_LAYER_WEIGHTS + 2 * (layer.experts.count // layout.ep if layer.experts else 0))
    return weights


def _count_learners(config: Config) -> int:
    """Count the policy and the critic, which has the policy's layers."""
    return 1 + config.algorithm.has_critic


def _idle_bytes(models: Sequence["_MicroBatchMemory"]) -> float:
    """Return what stays allocated after each of the models has run a micro-batch. They share one all-gather buffer."""
    return max(model.gather_buffer() for model in models) + sum(model.idle() for model in models)


def _microbatches_in_flight(layout: Layout, stage: int) -> int:
    """Return the most forward passes through a chunk whose backward pass has not yet run."""
    later_stages = layout.pp - 1 - stage
    return 1 + (later_stages if layout.vpp == 1 else 2 * later_stages + (layout.vpp - 1) * layout.pp)


@lru_cache(maxsize=256)
def _layers_by_chunk(model: Architecture, layout: Layout, stage: int) -> list[Counter[Layer]]:
    """Return how many layers of each kind are in each virtual stage of a pipeline rank."""
    return [Counter(model.layers[chunk]) for chunk in layout.chunk_layers(stage)]


class _MicroBatchMemory:
    """The terms of one micro-batch's activation memory on one rank, in bytes."""

    def __init__(
        self,
        config: Config,
        model: Architecture,
        layout: Layout,
        value_bytes: int,
        stage: int,
        batch: BatchShape,
        expert_load: float,
    ) -> None:
        self._config, self._model, self._layout, self._value_bytes = config, model, layout, value_bytes
        self._is_first, self._is_last = stage == 0, stage == layout.pp - 1
        self._is_recomputed = config.train.recompute == "full"
        largest = batch.groups[0]
        self._work = work = Workload(
            layout=layout,
            hidden=model.hidden,
            value_bytes=value_bytes,
            tokens=batch.tokens // layout.cp,
            query_runs=max(batch.runs),
            gathered_keys=max(batch.keys),
            longest_row=largest.prompt + largest.response,
            uses_flash=value_bytes == 2 and config.model.attention != "sdpa",
            expert_load=expert_load,
            zero_centered_norms=model.zero_centered_norms,
        )
        self._chunks = _layers_by_chunk(model, layout, stage)
        # For each kind of layer on this rank, the estimates of its attention and its MLP.
        self._layers = {
            layer: (layer.attention.activation_bytes(work), layer.mlp.activation_bytes(work))
            for chunk in self._chunks
            for layer in chunk
        }
        self._hidden, self._residual = work.hidden_bytes, work.residual_bytes
        self._predictions = min(batch.predictions, work.tokens)
        self._loss_slots = batch.rows * largest.response
        self._vocabulary = math.ceil(model.vocabulary / layout.tp)

    def gather_buffer(self) -> float:
        """Count Megatron's all-gather buffer for sequence parallelism."""
        return self._hidden * self._layout.sequence_parallel

    def idle(self) -> float:
        """Count what the model keeps between passes: in its layers, and its last received input."""
        counts = (item for chunk in self._chunks for item in chunk.items())
        layers = sum(count * block.idle for layer, count in counts for block in self._layers[layer])
        received = 2 * self._residual * (len(self._chunks) - self._is_first)  # With its gradient.
        return layers + received

    def inputs(self) -> float:
        """Count the RoPE table, and replayed routes, and the indices of tokens, predictions, keys and pieces."""
        work = self._work
        keys = work.gathered_keys
        indices = keys if work.uses_flash else 1.3 * (keys + work.tokens * work.longest_row / 256)
        token_bytes = 2 * self._model.rotary.dim * self._value_bytes + 80
        token_bytes += 32 * work.layout.cp * bool(self._model.linear_attention)
        if self._config.train.routing_replay and (experts := self._model.experts):
            token_bytes += 8 + 2 * experts.per_token * sum(chunk.total() for chunk in self._chunks)
        return work.tokens * token_bytes + 8 * indices + 9 * self._loss_slots

    def saved(self) -> float:
        """Count what the largest chunk holds from its forward pass to its backward pass, with its output."""
        chunks = [sum(count * self._saved_by(layer) for layer, count in chunk.items()) for chunk in self._chunks]
        return max(chunks) + self._residual

    def training(self) -> float:
        """Return the peak of temporary tensors in a pass with gradients."""
        layer = max(map(self._backward_of, self._layers), default=0)
        # The embedding's gradient for each token, and its sums by id, also in float32.
        embedding = (3 + 4 / self._value_bytes) * self._hidden * self._is_first
        head = max(self._head_forward(), self._head_backward(), self._value_head()) * self._is_last
        return self._pipeline_messages() + max(layer, embedding, head)

    def scoring(self) -> float:
        """Return the peak of a pass without gradients."""
        layer = max(map(self._forward_of, self._layers), default=0)
        head = max(self._head_forward(), self._value_head()) * self._is_last
        return self._pipeline_messages() + 2 * self._residual + max(layer, head)

    def _saved_by(self, layer: Layer) -> float:
        attention, mlp = self._layers[layer]
        return self._residual + (0 if self._is_recomputed else attention.saved + mlp.saved)

    def _forward_of(self, layer: Layer) -> float:
        attention, mlp = self._layers[layer]
        return attention.saved + max(attention.forward, mlp.saved + mlp.forward)

    def _backward_of(self, layer: Layer) -> float:
        attention, mlp = self._layers[layer]
        if self._is_recomputed:  # The layer runs again. Its output and that output's gradient stay until it is done.
            peak = 2 * self._residual + attention.saved + max(attention.backward, mlp.backward + mlp.saved)
        else:  # The MLP's saved tensors are freed before attention's backward pass.
            peak = max(attention.backward - mlp.saved, mlp.backward)
        return peak + 2 * self._residual  # The gradients of the residual and of a norm's output.

    def _pipeline_messages(self) -> float:
        """Count a message from each neighbouring stage. The interleaved schedule also sends and receives ahead."""
        return self._residual * (4 if self._layout.vpp > 1 else 2 - self._is_first - self._is_last)

    def _logits(self) -> float:
        """Count the float32 logits of one chunk of positions."""
        return 4 * min(head_chunk(self._config, True), self._predictions) * self._vocabulary

    def _head_inputs(self) -> float:
        """Count the final norm's output, the all-gathered sequence or its gradient, and the trained positions."""
        trained_share = self._predictions / self._work.tokens
        return self._residual + self._hidden * (1 + trained_share) + _LOSS_BYTES * self._loss_slots

    def _head_forward(self) -> float:
        return self._head_inputs() + self._logits() + self._uncompiled_head()

    def _head_backward(self) -> float:
        """Count a chunk's logits with their gradient, and the gradient of the trained positions."""
        positions = self._hidden * self._predictions / self._work.tokens
        return self._head_forward() + self._logits() * self._value_bytes / 4 + positions

    def _uncompiled_head(self) -> float:
        """Count the temporaries of one block of logits."""
        return 4 * min(self._logits(), 4 * HEAD_BLOCK_ELEMENTS["cuda"]) * (self._config.model.head == "torch")

    def _value_head(self) -> float:
        """Count a critic's float32 copy of the trained positions, and its gradient."""
        return (self._head_inputs() + 8 * self._predictions * self._model.hidden) * self._config.algorithm.has_critic
