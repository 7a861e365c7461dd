"""What a pass allocates on a GPU beside the model's state, on Megatron's local layers. Imports no torch.

A pass keeps some tensors for its backward half. On top of those it works on one thing at a time: attention, an MLP,
the head or the embedding. Its peak is what is kept, plus the largest of these.
"""

import math
from dataclasses import dataclass

from megarl.config.schema import Config
from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.planning.batch_shapes import BatchShape, fullest_batches
from megarl.planning.hardware import head_chunk

_LOSS_BYTES = 256  # For each slot of [rows, longest response]: an objective's intermediate values and gradients.
_TENSOR_BYTES = 4096  # For each weight: the padding in Megatron's buffers, and the allocator's rounding.


@dataclass(frozen=True)
class Activations:
    training: int  # The peak of a pass with gradients,
    scoring: int  # and of one without.
    idle: int  # What stays allocated between passes.


def activation_bytes(
    config: Config, model: Architecture, layout: Layout, width: int, stage: int, row: int, expert_load: float = 1
) -> Activations:
    """`width` is a value's bytes. `expert_load` is what this rank's experts get, over an even share."""
    passes = [
        _Pass(config, model, layout, width, stage, batch, expert_load) for batch in fullest_batches(config, layout, row)
    ]
    idle = max(each.idle() for each in passes) + padding_bytes(config, model, layout, stage)
    # In a pipeline, the micro-batches in flight may be larger than the one that is worked on.
    waiting = max(each.kept() for each in passes) * (passes[0].in_flight - 1)
    inputs = max(each.inputs() for each in passes) * (passes[0].in_flight + 1)
    return Activations(
        training=math.ceil(idle + inputs + waiting + max(each.kept() + each.training() for each in passes)),
        scoring=math.ceil(idle + inputs + max(each.scoring() for each in passes)),
        idle=math.ceil(idle),
    )


def padding_bytes(config: Config, model: Architecture, layout: Layout, stage: int) -> int:
    experts = model.experts.count // layout.ep if model.experts else 0
    weights = 3 + sum(layout.stage_layers[stage :: layout.pp]) * (10 + 2 * experts)
    return _count_models(config) * weights * _TENSOR_BYTES


def _count_models(config: Config) -> int:
    return 1 + config.algorithm.has_critic + config.algorithm.has_reference


class _Pass:
    """Sizes in bytes, for one micro-batch on one rank."""

    def __init__(
        self,
        config: Config,
        model: Architecture,
        layout: Layout,
        width: int,
        stage: int,
        batch: BatchShape,
        load: float,
    ) -> None:
        self._config, self._model, self._layout, self._width = config, model, layout, width
        self._is_first, self._is_last = stage == 0, stage == layout.pp - 1
        self._chunks = layout.stage_layers[stage :: layout.pp]
        later = layout.pp - 1 - stage
        # Passes through one chunk that have begun and not ended.
        self.in_flight = 1 + (later if layout.vpp == 1 else 2 * later + (layout.vpp - 1) * layout.pp)

        self._tokens = tokens = batch.tokens // layout.cp
        self._own_tokens = tokens // (layout.tp if layout.sequence_parallel else 1)
        self._routed = load * self._own_tokens * model.experts.per_token if model.experts else 0
        self._predictions = min(batch.predictions, tokens)
        self._runs, self._keys, largest = max(batch.runs), max(batch.keys), batch.groups[0]
        self._slots, self._longest = batch.rows * largest.response, largest.prompt + largest.response

        self._heads, self._kv_heads = model.heads // layout.tp, math.ceil(model.kv_heads / layout.tp)
        self._hidden = tokens * model.hidden * width
        self._residual = self._own_tokens * model.hidden * width
        self._query, self._key = (tokens * heads * model.head_dim * width for heads in (self._heads, self._kv_heads))
        self._vocabulary = math.ceil(model.vocabulary / layout.tp)
        self._embedding = self._vocabulary * model.hidden * width

    def idle(self) -> float:
        """Megatron's buffer for gathering the sequence, and each model's last routing and last received input."""
        experts = self._model.experts.count if self._model.experts else 0
        routing = sum(self._chunks) * 9 * self._own_tokens * experts
        received = 2 * self._residual * (len(self._chunks) - self._is_first)  # With its gradient.
        return self._hidden * self._layout.sequence_parallel + _count_models(self._config) * (routing + received)

    def inputs(self) -> float:
        """The rotary table, and the indices of tokens, predictions and keys."""
        indices = self._keys if self._uses_flash else 1.3 * (self._keys + self._tokens * self._longest / 256)
        return self._tokens * (2 * self._model.head_dim * self._width + 80) + 8 * indices + 9 * self._slots

    def kept(self) -> float:
        """From a chunk's forward pass to its backward pass, with the chunk's output."""
        is_recomputed = self._config.train.recompute == "full"
        layer = self._residual + (0 if is_recomputed else self._attention_saved() + self._mlp_saved())
        return max(self._chunks) * layer + self._residual

    def training(self) -> float:
        model, is_recomputed = self._model, self._config.train.recompute == "full"
        attention, mlp = self._attention_backward(), self._mlp_working()
        if is_recomputed:  # The layer runs again. Its output and that output's gradient stay until it is done.
            layer = 2 * self._residual + self._attention_saved() + max(attention, mlp + self._mlp_saved())
        else:  # The MLP's values are freed before the attention's gradient is computed.
            layer = max(attention - self._mlp_saved(), mlp)
        layer += 2 * self._residual  # The gradients of the residual and of a norm's output.
        embedding = (2 * self._hidden + self._embedding) * self._is_first
        # The head's gradient of a tied weight waits for the embedding's, and their sum is a third.
        tied = self._embedding * (model.tied and self._layout.pp == 1)
        head = max(self._head_forward(), self._head_backward(), self._value_head()) * self._is_last
        return self._neighbours() + max(layer + tied, embedding + 2 * tied, head)

    def scoring(self) -> float:
        gathered = 2 * self._keys * self._key / self._tokens
        layer = self._attention_saved() + max(gathered, self._mlp_saved() + self._mlp_working())
        head = max(self._head_forward(), self._value_head()) * self._is_last
        return self._neighbours() + 2 * self._residual + max(layer, head)

    @property
    def _uses_flash(self) -> bool:
        return self._width == 2 and self._config.model.attention != "sdpa"

    def _neighbours(self) -> float:
        """A message from each neighbouring stage. The interleaved schedule also sends and receives ahead."""
        return self._residual * (4 if self._layout.vpp > 1 else 2 - self._is_first - self._is_last)

    def _attention_saved(self) -> float:
        """The norm's output, the rotated queries, all ranks' keys and values, the output and its log-sums."""
        model, query, key = self._model, self._query, self._key
        saved = self._residual + 2 * query + 2 * key * self._layout.cp + 4 * self._tokens * (self._heads + 2)
        if model.qk_norm:  # Their inputs: a copy of the queries, and the projection that the keys are a view of.
            # Ranks that share a key-value head each gather the whole projection.
            projection = (query + 2 * key) if self._layout.tp <= model.kv_heads else self._whole_projection()
            saved += query + projection + 4 * self._tokens * (self._heads + self._kv_heads)
        return saved

    def _whole_projection(self) -> int:
        return self._query * self._layout.tp + 2 * self._key * self._model.kv_heads

    def _attention_backward(self) -> float:
        one_query, one_key, width = self._query / self._tokens, self._key / self._tokens, self._width
        # The gradients of the keys and values, and the float32 sum of one of them.
        summed = self._key * self._layout.cp * (2 + 4 / width)
        if self._uses_flash:
            # The kernel sums the queries' gradient in float32, padded by 128 for each run. Where heads share keys,
            # it holds the keys' and values' gradients for each head.
            workspace = (self._tokens + 128 * self._runs) * (2 * one_query + 4 * self._heads)
            workspace += 2 * self._keys * one_query * (self._heads > self._kv_heads)
            # The gathered keys and values with their gradients. After the kernel, one is cast to float32.
            kernel = 4 * self._keys * one_key + max(workspace, 2 * self._keys * one_key + summed)
        else:  # One block of SDPA at a time: its keys, values, gradients and mask. All sums are in float32.
            mask = max(2**20, 256 * self._longest) * self._heads // self._kv_heads * (2 + width)
            sums = summed + (self._key * self._layout.cp + self._query) * 4 / width
            kernel = min(self._keys, max(2**15, self._longest)) * one_key * 10 + mask + sums
        gathering = 3 * self._whole_projection() if self._layout.tp > self._model.kv_heads else 0
        # Beside the kernel are the gradients of its output and queries. Before and after it are the projections'.
        projecting = self._hidden + self._query + 2 * self._key
        weight = self._model.hidden * (one_query + 2 * one_key)
        return max(2 * self._query + kernel, gathering, projecting + weight)

    def _mlp_saved(self) -> float:
        """The norm's input and output, the gate's and the up projection's outputs, and their product."""
        model, width = self._model, self._width
        if not model.experts:
            return 2 * self._residual + 3 * self._tokens * model.ffn / self._layout.tp * width
        router = self._own_tokens * (9 * model.experts.count + 40 * model.experts.per_token)
        return 2 * self._residual + router + self._routed * (model.hidden + 3 * model.ffn) * width

    def _mlp_working(self) -> float:
        model, width = self._model, self._width
        if not model.experts:  # The gradients of the first projection's output, its gathered input and its weight.
            return 2 * (self._tokens + model.hidden) * model.ffn / self._layout.tp * width + self._hidden
        # Routed tokens are copied as they are permuted, exchanged, computed and joined.
        return (4 * self._routed + 2 * model.ffn) * model.hidden * width

    def _logits(self) -> float:
        """One chunk's, in float32."""
        return 4 * min(head_chunk(self._config, True), self._predictions) * self._vocabulary

    def _head_inputs(self) -> float:
        """The final norm's output, the gathered sequence or its gradient, and the positions that are trained."""
        return self._residual + self._hidden * (1 + self._predictions / self._tokens) + _LOSS_BYTES * self._slots

    def _head_forward(self) -> float:
        return self._head_inputs() + 2 * self._logits()

    def _head_backward(self) -> float:
        """The weight's gradient in float32, and beside it a chunk's logits and their gradient, or the final cast."""
        copies = 2 if self._config.needs().entropy_gradient else 1.5 if self._width < 4 else 1
        beside = max(copies * self._logits(), self._embedding * (self._width < 4))
        return self._head_inputs() + self._embedding * 4 / self._width + beside

    def _value_head(self) -> float:
        """A critic's float32 copy of the trained positions, and its gradient."""
        has_critic = self._config.algorithm.has_critic
        return (self._head_inputs() + 8 * self._predictions * self._model.hidden) * has_critic
