"""Undoing a step that was interrupted between its updates, so that the step before it can still be saved."""

import torch
from torch import Tensor

from megarl.planning.hardware import offloads_whole_state
from megarl.planning.job import Job
from megarl.planning.memory import GIB, host_bytes
from megarl.trainer.learner import Learner
from megarl.trainer.trainer import Trainer

# With checkpoint.rollback=auto, the trainer may use this much of a node's memory. The rest is left for the servers,
# Ray and a save.
_MAX_HOST_FRACTION = 0.5


class Rollback:
    """Restores the weights and the optimizer state from the start of a step.

    It keeps a copy of them in host memory if there is room, unless offloading already leaves one there.
    """

    def __init__(self, job: Job, trainer: Trainer) -> None:
        config, is_shared = job.config, job.placement.is_shared
        host = host_bytes(config, job.model.architecture, job.layout, is_shared, job.on_gpu)
        # A CPU rank's own weights, gradients and optimizer are in host memory too.
        rank_bytes = host["offloaded"] + host["rollback"] * (1 if job.on_gpu else 2.5)
        rank_bytes += host["checkpoint"] * (config.checkpoint.background is True)  # With `auto`, that copy gives way.
        needed, available = rank_bytes * job.placement.max_ranks_per_node(), min(m.host_bytes for m in job.machines)
        has_room = config.checkpoint.rollback is True or needed <= _MAX_HOST_FRACTION * available
        self._trainer, self.makes_copies = trainer, bool(host["rollback"]) and has_room
        self._copies: dict[str, list[Tensor]] = {}
        self.is_possible = self.makes_copies or offloads_whole_state(config, is_shared)
        self.warning = ""
        if host["rollback"] and not has_room:
            self.warning = (
                "nothing will be saved if a step is interrupted between its updates: the copy needed to undo them "
                f"would bring a node to {needed / GIB:.0f} of its {available / GIB:.0f} GiB of memory. "
                "Set checkpoint.rollback=true to keep the copy anyway."
            )

    @torch.no_grad()
    def snapshot(self) -> None:
        """Copy the weights and the optimizer state to the host, before a step's first update."""
        for learner in self._trainer.learners if self.makes_copies else ():
            with learner.optimizer.state_on_device(changes=False):
                tensors = _trained_tensors(learner)
                if learner.name not in self._copies:
                    self._copies[learner.name] = [torch.empty_like(tensor, device="cpu") for tensor in tensors]
                for copy, tensor in zip(self._copies[learner.name], tensors, strict=True):
                    copy.copy_(tensor)

    @torch.no_grad()
    def restore(self) -> None:
        """Restore the weights and the optimizer state, for a last save.

        Adam's step count is not restored, so training must not continue in this process.
        """
        if not self.makes_copies:  # The host still holds what was offloaded while the servers sampled.
            self._trainer.revert_to_offloaded()
            return
        for learner in self._trainer.learners:
            with learner.optimizer.state_on_device(changes=True):
                for tensor, copy in zip(_trained_tensors(learner), self._copies[learner.name], strict=True):
                    tensor.copy_(copy)


def _trained_tensors(learner: Learner) -> list[Tensor]:
    return [*(parameter for _, parameter in learner.model.parameters()), *learner.optimizer.state_tensors()]
