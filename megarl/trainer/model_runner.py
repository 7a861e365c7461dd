"""Running micro-batches through Megatron's pipeline schedules, with or without the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor

from megarl.models.megatron_model import Model
from megarl.trainer.batching.loader import MicroBatchLoader
from megarl.trainer.batching.microbatch import MicroBatch
from megarl.trainer.head import Head
from megarl.trainer.stop_poller import StopPoller

# Takes a micro-batch and the model's outputs, each [rows, longest response]: log-probs and entropies, or a critic's
# values. Returns the micro-batch's part of the mini-batch's loss.
Loss = Callable[..., Tensor]


@contextmanager
def _no_grad_sync(modules: list[Any]) -> Iterator[None]:
    """Accumulate gradients in the block without reducing them across data-parallel ranks."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.no_sync())
        yield


def _skip_microbatch(module: Any) -> tuple[Tensor, Callable[..., Any]]:
    """Stand in for a forward step. One number passes along the pipeline and back, so that its messages still match."""
    decoder = get_attr_wrapped_model(module, "decoder")
    if decoder.pre_process:
        output = next(module.parameters()).new_zeros(1, 1, 1, dtype=decoder.config.pipeline_dtype)
    else:
        output = decoder.input_tensor.clone()
    return output, lambda output, **_: (output.sum(), torch.tensor(0, dtype=torch.int), {})


@dataclass(frozen=True)
class ModelRunner:
    """Runs one model's forward and backward passes. Every rank must make the same calls.

    A pass is one run of Megatron's schedule, so a pipeline fills and drains once. After a stop request it skips the
    micro-batches that have not started, and raises `Preempted` on all ranks.
    """

    model: Model
    head: Head | None  # None for a critic, whose output layer gives one value for each token.
    entropy_grad: bool = False  # Whether the loss may differentiate the entropy.
    stop_poller: StopPoller | None = None

    @torch.no_grad()
    def forward[T](self, batches: MicroBatchLoader, collect: Callable[[MicroBatch, Tensor], T]) -> list[T]:
        """Run the model without gradients, and return what `collect` returns for each micro-batch.

        `collect` runs on the last pipeline stage only. It gets log-probs or values, [rows, longest response].
        """

        def finish(batch: MicroBatch, output: Tensor, non_loss_data: bool) -> T:
            return collect(batch, output[0])

        return self._run_pass(self.model.chunks, batches, finish, forward_only=True)

    def backward(self, modules: list[Any], batches: MicroBatchLoader, loss: Loss) -> None:
        """Run the forward and backward passes, and reduce the gradients. `modules` are the model's chunks in DDP."""

        def finish(batch: MicroBatch, output: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            # Megatron rescales the loss unless it is returned in this three-part form, with a token count.
            tokens = torch.tensor(len(batch.predictions.local), dtype=torch.int)
            return loss(batch, *output), tokens, {}

        # An overlapped gradient reduction must not start before the last micro-batch.
        self.model.config.no_sync_func = partial(_no_grad_sync, modules)
        self._run_pass(modules, batches, finish, forward_only=False)
        self.model.config.no_sync_func = None

    def _run_pass(
        self, modules: list[Any], batches: MicroBatchLoader, finish: Callable[..., Any], forward_only: bool
    ) -> list[Any]:
        """Run Megatron's schedule once, and return what `finish` makes of each micro-batch's output."""
        if not batches:  # Every rank has the same number.
            return []

        def forward_step(numbers: Iterator[int], module: Any) -> tuple[Tensor, Callable[..., Any]]:
            number = next(numbers)
            # The last one is never skipped: it starts the gradient reduction, which a faster replica may be waiting in.
            if not should_run(number) and number < len(batches) - 1:
                return _skip_microbatch(module)
            batch = load(number)
            predict = partial(self._predict, batch)
            output = module(batch.tokens, None, None, packed_seq_params=batch.attention, output_processor=predict)
            return output, partial(finish, batch)

        polling = self.stop_poller.polling(self.model) if self.stop_poller else nullcontext(lambda _: True)
        with polling as should_run, batches.prefetching() as load:
            results: list[Any] = get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(range(len(batches))) for _ in modules],
                model=modules,
                num_microbatches=len(batches),
                seq_length=self.model.layout.token_multiple,  # Unused, since stages send each other their shapes.
                micro_batch_size=1,
                forward_only=forward_only,
                collect_non_loss_data=forward_only,
            )
            if not forward_only:
                # It gets no token count, since each loss is already divided by the mini-batch's denominator.
                finalize_model_grads(modules, num_tokens=None)
        return results

    def _predict(
        self, batch: MicroBatch, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any
    ) -> Tensor:
        """Apply the output layer to the trained positions of `hidden_states`, [this rank's tokens, 1, hidden].

        Every rank of the last stage gets the whole result, [outputs, rows, longest response]. The outputs are the
        log-probs and the entropies, or a critic's values.
        """
        layout, predictions = self.model.layout, batch.predictions
        # The backward pass of either mapping sums the vocabulary shards' gradients. A value head is not sharded.
        is_sharded = self.head is not None
        if layout.sequence_parallel:
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, is_sharded)
        hidden = hidden_states.squeeze(1).index_select(0, predictions.positions)
        if is_sharded and not layout.sequence_parallel:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        weight = output_layer.weight if output_weight is None else output_weight
        if self.head:
            logprobs, entropy = self.head(hidden, weight, predictions.targets, predictions.kept)
            values = torch.stack([logprobs, entropy if self.entropy_grad else entropy.detach()])
        else:
            values = weight.float() @ hidden.float().T
        if layout.cp > 1:
            # Every context-parallel rank computes the whole loss, and its gradient reaches only its own tokens.
            values = values.new_zeros(len(values), predictions.count).index_copy(1, predictions.local, values)
            group = parallel_state.get_context_parallel_group()
            values = tensor_parallel.reduce_from_tensor_model_parallel_region(values, group=group)
        index = predictions.index_of_token  # Padding points at the column of zeros that is appended here.
        return F.pad(values, (0, 1)).index_select(1, index.flatten()).view(len(values), *index.shape)
