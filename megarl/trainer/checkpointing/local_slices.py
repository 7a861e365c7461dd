"""Which slices of a checkpoint this rank holds, and in which of its tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from megatron.core import parallel_state
from torch import Tensor

from megarl.checkpoint.slices import Slice, cut_into_slices, state_prefix
from megarl.trainer.learner import Learner
from megarl.trainer.optimizer import MASTER, MOMENTS


@dataclass(frozen=True)
class LocalSlice:
    """A slice of a checkpoint, which is a run of the elements of one of this rank's tensors."""

    slice: Slice
    tensor: Tensor
    start: int  # In the flattened tensor.

    @property
    def nbytes(self) -> int:
        return self.slice.elements * self.tensor.itemsize

    def view(self) -> Tensor:
        """Return the elements as a vector. The tensor must not be offloaded."""
        return self.tensor.detach().view(-1)[self.start : self.start + self.slice.elements]


def saved_prefixes(learner: Learner) -> list[str]:
    """Return the prefixes under which a checkpoint holds every trained weight's key."""
    return ["", *map(state_prefix, _state_names(learner))]


def slices_to_save(learner: Learner) -> Iterator[LocalSlice]:
    """Yield this rank's share of a checkpoint: its shard of the optimizer's state, and the same elements' weights.

    Over all ranks, these cover each tensor once.
    """
    tp_rank = parallel_state.get_tensor_model_parallel_rank()
    for weight, parameter in learner.model.parameters():
        # Experts are not split by TP, but their optimizer is sharded over the TP ranks too.
        is_tp_copy = tp_rank > 0 and weight.split == "none" and weight.expert is None
        if is_tp_copy or getattr(parameter, "shared", False):  # The latter is the last stage's tied embedding.
            continue
        owned, state = learner.optimizer.shard_of(parameter)
        for start, part in cut_into_slices(weight, tp_rank, learner.model.layout.tp, owned):
            yield LocalSlice(part, parameter, start)
            for name in _state_names(learner):
                yield LocalSlice(replace(part, prefix=state_prefix(name)), state[name], start - owned.start)
    if tp_rank == parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0 and not learner.model.lora:
        for weight, buffer in learner.model.weights():
            if weight.is_frozen:
                yield LocalSlice(Slice(weight, tuple(map(range, weight.shape))), buffer, 0)


def slices_to_load(learner: Learner, prefixes: dict[str, str]) -> Iterator[LocalSlice]:
    """Yield this rank's shard of the optimizer's state. `prefixes` names each state to load, and where it is stored."""
    tp_rank = parallel_state.get_tensor_model_parallel_rank()
    for weight, parameter in learner.model.parameters():
        owned, state = learner.optimizer.shard_of(parameter)
        for start, part in cut_into_slices(weight, tp_rank, learner.model.layout.tp, owned):
            for name, prefix in prefixes.items():
                yield LocalSlice(replace(part, prefix=prefix), state[name], start - owned.start)


def _state_names(learner: Learner) -> tuple[str, ...]:
    return (MASTER, *MOMENTS) if learner.optimizer.has_master_copy else MOMENTS
