"""Megatron's DDP wrapper and its distributed AdamW."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from megarl.config.schema import OptimConfig
from megarl.models.megatron_model import Model
from megarl.trainer.offload import Offloaded

MOMENTS = ("exp_avg", "exp_avg_sq")
MASTER = "param"  # Megatron's name for the float32 master weights.


class Optimizer:
    """Holds a model's gradient buffers and this rank's shard of the AdamW state.

    Build it after the weights are loaded, since it copies its float32 master weights from them.
    """

    def __init__(self, model: Model, config: OptimConfig, offload: bool, overlap: bool) -> None:
        self._clip, self._device = config.clip_grad, model.device
        ddp = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True, overlap_grad_reduce=overlap
        )
        self.modules = [DistributedDataParallel(model.config, ddp, chunk) for chunk in model.chunks]
        megatron_config = OptimizerConfig(
            lr=config.lr,
            weight_decay=config.weight_decay,
            adam_beta1=config.beta1,
            adam_beta2=config.beta2,
            adam_eps=config.eps,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        # No overrides: Megatron's would exempt norms and biases from weight decay, and torch's AdamW does not.
        self._megatron = get_megatron_optimizer(megatron_config, self.modules, config_overrides={})
        # Megatron has one optimizer for the dense weights and one for the experts.
        self.parts = [part for part in self._megatron.chained_optimizers if not part.is_stub_optimizer]
        for part in self._megatron.chained_optimizers:
            part._defer_param_sync = True  # Each would all-gather the other's weights too, so `step` does it once.
        for adam, _, parameter in self._parameters():
            adam.state[parameter].update({name: torch.zeros_like(parameter) for name in MOMENTS})
        self.set_updates(0)
        self.has_master_copy = model.config.bf16  # In float32 it is a view of the model's own weights.
        state = self.state_tensors()
        self.offloaded = Offloaded(state if offload else [])
        self.resident = [] if offload else state  # What stays on the device between steps.
        self.gradients = [vars(parameter)["main_grad"] for _, parameter in model.parameters()]

    def set_updates(self, updates: int) -> None:
        """Set Adam's step count, which torch's AdamW keeps separately for each parameter."""
        for adam, group, parameter in self._parameters():
            if isinstance(adam, torch.optim.AdamW):
                group["fused"] = True
                adam.state[parameter]["step"] = torch.full((), float(updates), device=parameter.device)
            else:  # The fused Adam of Transformer Engine or apex keeps one for each group.
                group["step"] = updates

    def state_tensors(self) -> list[Tensor]:
        """Return this rank's shard of the moments and of the master weights."""
        moments = [adam.state[parameter][name] for adam, _, parameter in self._parameters() for name in MOMENTS]
        return moments + [parameter for *_, parameter in self._parameters() if self.has_master_copy]

    def shard_of(self, parameter: Tensor) -> tuple[range, dict[str, Tensor]]:
        """Return the elements of a flattened parameter that this rank updates, and their state as vectors by name.

        Both are empty if other replicas update all of it. The state may be offloaded.
        """
        for part in self.parts:
            if parameter in part.model_param_gbuf_map:
                owned = part._get_model_param_range_map(parameter)["param"]
                state = part._get_main_param_and_optimizer_states(parameter)
                return range(owned.start, owned.end), {name: state[name] for name in (MASTER, *MOMENTS)}
        return range(0), {}

    def state_on_device(self, changes: bool) -> AbstractContextManager[None]:
        """Return a context in which the state is on the device. `changes` says whether the block writes to it."""
        return self.offloaded.on_device(changes)

    def zero_grad(self) -> None:
        """Clear the gradients before a new mini-batch."""
        for module in self.modules:
            module.zero_grad_buffer()
        self._megatron.zero_grad()

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip the gradients, update the weights, and return the gradient norm before clipping.

        If the norm is not finite, nothing is changed.
        """
        with self.state_on_device(changes=True):
            self._megatron.prepare_grads()
            total = self._gradient_norm()
            norm = total.item()  # An update's only wait for the GPU.
            if math.isfinite(norm):
                if self._clip is not None:  # Without Transformer Engine or apex, Megatron's clip makes a copy.
                    parameters = [parameter for *_, parameter in self._parameters()]
                    torch.nn.utils.clip_grads_with_norm_(parameters, self._clip, total)
                for _, group, _ in self._parameters():
                    group["lr"] = lr
                self._megatron.step_with_ready_grads()
                for module in self.modules:
                    module.start_param_sync()  # It is synchronous, since the gather is not overlapped.
        return norm

    def _gradient_norm(self) -> Tensor:
        """Return the global gradient norm as a scalar on the device.

        Without Transformer Engine or apex, Megatron's own would wait for the GPU once for each weight.
        """
        squares = torch.zeros(len(self._megatron.chained_optimizers), device=self._device)
        for square, part in zip(squares.split(1), self._megatron.chained_optimizers, strict=True):
            if gradients := part.get_grads_for_grad_norm():  # Each weight counts on only one rank.
                square += torch.nn.utils.get_total_norm(gradients).square()
            dist.all_reduce(square, group=part.get_grad_stats_parallel_group())
        return squares.sum().sqrt()

    def _parameters(self) -> Iterator[tuple[torch.optim.Optimizer, dict[str, Any], Tensor]]:
        """Yield each of this rank's parameter shards, with its torch optimizer and its parameter group."""
        for adam in (part.optimizer for part in self.parts):
            for group in adam.param_groups:
                for parameter in group["params"]:
                    yield adam, group, parameter
