"""The linear layers of the attention modules that megarl builds itself, on Transformer Engine or on local layers."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.backends import get_backend
from torch import Tensor


class ReplicatedLinear(torch.nn.Linear):
    """A linear layer that every tensor-parallel rank has whole. It never runs in FP8."""

    def __init__(self, inputs: int, outputs: int, config: Any) -> None:
        super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def reset_parameters(self) -> None:
        """Leave the weight uninitialized, since it is loaded."""

    def forward(self, input: Tensor) -> Any:
        """Return the output and no bias, as Megatron's linear layers do."""
        return super().forward(input), None


class Projections:
    """Builds linear layers without biases. Each returns its output and None."""

    def __init__(self, config: Any, tp_group: Any) -> None:
        self._config, self._group, self._backend = config, tp_group, get_backend(config.transformer_impl)
        self._options = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": True}

    def column_parallel(self, inputs: int, outputs: int) -> Any:
        """Return a layer that takes this rank's tokens, and gives its share of the channels for all tokens."""
        layer = self._backend.column_parallel_linear()
        return layer(inputs, outputs, gather_output=False, is_expert=False, tp_group=self._group, **self._options)

    def row_parallel(self, inputs: int, outputs: int) -> Any:
        """Return a layer that takes this rank's share of the channels, and gives all of them for its own tokens."""
        layer = self._backend.row_parallel_linear()
        return layer(inputs, outputs, input_is_parallel=True, is_expert=False, tp_group=self._group, **self._options)

    def replicated(self, inputs: int, outputs: int) -> Any:
        """Return a layer that every rank has whole, and applies to its own tokens."""
        if self._config.transformer_impl == "local":
            return ReplicatedLinear(inputs, outputs, self._config)
        layer = self._backend.linear()
        return layer(inputs, outputs, parallel_mode="duplicated", skip_weight_param_allocation=False, **self._options)

    def share_with_all_heads(self, values: Tensor) -> Tensor:
        """Return a replicated layer's output for all tokens, for use by this rank's heads.

        The backward pass sums the ranks' gradients. Without that sum, the log-probs are right and the gradients wrong.
        """
        if self._config.sequence_parallel:
            shared: Tensor = tensor_parallel.gather_from_sequence_parallel_region(values, True, group=self._group)
        else:
            shared = tensor_parallel.copy_to_tensor_model_parallel_region(values, group=self._group)
        return shared
