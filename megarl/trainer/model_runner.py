"""Micro-batches through Megatron's pipeline schedules, forward only or with their gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megarl.models.megatron_model import Model
from megarl.trainer.batching.microbatch import LazyBatch, MicroBatch
from megarl.trainer.head import Head

# From a micro-batch, its log-probs and its entropies, or a critic's values, to its share of the mini-batch's loss.
Loss = Callable[..., Tensor]
# Called on every rank every few micro-batches, where a pass can be given up by raising.
StopCheck = Callable[[], None]


@contextmanager
def _without_reducing(modules: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.no_sync())
        yield


@dataclass(frozen=True)
class ModelRunner:
    model: Model
    head: Head | None  # A critic has none.
    entropy_grad: bool = False

    @torch.no_grad()
    def forward[T](
        self, batches: Sequence[LazyBatch], keep: Callable[[MicroBatch, Tensor], T], pause: StopCheck
    ) -> list[T]:
        """What `keep` makes of each micro-batch's log-probs or values, [rows, longest response], on the last stage."""

        def finish(batch: MicroBatch, output: Tensor, non_loss_data: bool) -> T:
            return keep(batch, output[0])

        stretches = self._stretches(batches, pause)
        return [out for stretch in stretches for out in self._run(self.model.chunks, stretch, finish, True)]

    def backward(self, modules: list[Any], batches: Sequence[LazyBatch], loss: Loss, pause: StopCheck) -> None:
        """Accumulate and reduce the gradients of `modules`, which are the chunks in Megatron's DDP."""

        def finish(batch: MicroBatch, output: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            # Only the three-part form, with a token count, keeps Megatron from rescaling the loss.
            tokens = torch.tensor(len(batch.predictions.mine), dtype=torch.int)
            return loss(batch, *output), tokens, {}

        for stretch in self._stretches(batches, pause):
            # Where the reduction overlaps, it starts in the last micro-batch of the last stretch, and not before.
            is_last, hold_back = stretch[-1] is batches[-1], partial(_without_reducing, modules)
            self.model.config.no_sync_func = hold_back if is_last else None
            with nullcontext() if is_last else hold_back():
                self._run(modules, stretch, finish, forward_only=False)
        self.model.config.no_sync_func = None
        if batches:
            # No token count: losses already carry the mini-batch's denominator.
            finalize_model_grads(modules, num_tokens=None)

    def _stretches(self, batches: Sequence[LazyBatch], pause: StopCheck) -> Iterator[Sequence[LazyBatch]]:
        """A pipeline drains at the end of each, so its stretches are long enough to make that cheap."""
        size = 16 * self.model.layout.pp if self.model.layout.pp > 1 else 4
        for start in range(0, len(batches), size):
            yield batches[start : start + size]
            pause()

    def _run(
        self, modules: list[Any], batches: Sequence[LazyBatch], finish: Callable[..., Any], forward_only: bool
    ) -> list[Any]:
        def forward_step(remaining: Iterator[LazyBatch], module: Any) -> tuple[Tensor, Callable[..., Any]]:
            batch = next(remaining)()
            predict = partial(self._predict, batch)
            output = module(batch.tokens, None, None, packed_seq_params=batch.attention, output_processor=predict)
            return output, partial(finish, batch)

        results: list[Any] = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches) for _ in modules],
            model=modules,
            num_microbatches=len(batches),
            seq_length=self.model.layout.token_multiple,  # Unused: stages tell each other their shapes.
            micro_batch_size=1,
            forward_only=forward_only,
            collect_non_loss_data=forward_only,
        )
        return results

    def _predict(
        self, batch: MicroBatch, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any
    ) -> Tensor:
        """[outputs, rows, longest response], whole on every rank of the last stage."""
        layout, predictions = self.model.layout, batch.predictions
        # Either mapping's backward pass sums the vocabulary shards' gradients. A value head is not sharded.
        is_sharded = self.head is not None
        if layout.sequence_parallel:
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, is_sharded)
        hidden = hidden_states.squeeze(1).index_select(0, predictions.positions)
        if is_sharded and not layout.sequence_parallel:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        weight = output_layer.weight if output_weight is None else output_weight
        if self.head:
            logprobs, entropy = self.head(hidden, weight, predictions.targets)
            values = torch.stack([logprobs, entropy if self.entropy_grad else entropy.detach()])
        else:
            values = weight.float() @ hidden.float().T
        if layout.cp > 1:
            # Each rank then computes the whole loss, and its gradient reaches only the rank's own tokens.
            values = values.new_zeros(len(values), predictions.count).index_copy(1, predictions.mine, values)
            group = parallel_state.get_context_parallel_group()
            values = tensor_parallel.reduce_from_tensor_model_parallel_region(values, group=group)
        slots = predictions.of_slot
        return F.pad(values, (0, 1)).index_select(1, slots.flatten()).view(len(values), *slots.shape)
