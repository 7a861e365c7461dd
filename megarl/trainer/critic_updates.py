"""PPO's use of the critic: advantages and returns for every token, and the critic's own optimizer steps."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megarl.algorithms.advantages.gae import (
    generalized_advantages,
    token_rewards,
    value_loss,
    whitening,
    whitening_scale,
)
from megarl.algorithms.aggregation import Aggregator
from megarl.config.schema import Config
from megarl.core.errors import RunError
from megarl.core.records import Floats, Ints
from megarl.trainer.batching.microbatch import MicroBatch
from megarl.trainer.learner import Learner
from megarl.trainer.model_runner import StopCheck
from megarl.trainer.step import LocalBatch, Step, is_last_stage


class CriticUpdates:
    def __init__(self, step: Step, critic: Learner, config: Config) -> None:
        self._step, self._critic, self._config = step, critic, config
        self._minibatches = step.minibatches(config.critic.minibatch_rows or config.train.minibatch_rows)

    def estimate(self, share: LocalBatch, divergences: dict[int, Floats], pause: StopCheck) -> None:
        """Store the columns `values`, `returns` and `advantages`. `share` is of all rows with tokens."""
        step, algorithm = self._step, self._config.algorithm
        if step.tokens == 1:
            raise RunError("Advantages cannot be whitened over one token. Use more prompts or samples.")
        values, advantages = step.compute("values", self._critic.passes, share, pause), {}
        for row, row_values in values.items():
            divergence = divergences.get(row, np.zeros_like(row_values))
            rewards = token_rewards(step.index.reward[row], divergence, algorithm.kl_reward)
            advantages[row] = generalized_advantages(rewards, row_values, algorithm.gamma, algorithm.lam)
            if algorithm.kl_reward:
                step.tally.add("train/reward_kl", float(divergence.mean()) / len(step.nonempty))
        step.store("returns", share, {row: advantages[row] + values[row] for row in values})
        if is_last_stage() and step.tokens:
            scale = whitening_scale(step.index.reward)  # Whitening undoes it.
            advantages = {row: row_advantages * scale for row, row_advantages in advantages.items()}
            sums = [sum(float((row**power).sum()) for row in advantages.values()) for power in (1, 2)]
            totals = torch.tensor(sums, dtype=torch.float64)
            dist.all_reduce(totals, group=parallel_state.get_data_parallel_group_gloo())
            mean, deviation = whitening(step.tokens, *totals.tolist())
            advantages = {row: (row_advantages - mean) / deviation for row, row_advantages in advantages.items()}
        step.store("advantages", share, advantages)

    def all(self, rate: float) -> list[Callable[[StopCheck], None]]:
        return [partial(self._update, rows, rate) for rows in self._minibatches]

    def _update(self, rows: Ints, rate: float, pause: StopCheck) -> None:
        step, config = self._step, self._config.critic
        share = step.share(step.plan(np.intersect1d(rows, step.nonempty)))
        old_values, returns = share.read(step.columns["values"]), share.read(step.columns["returns"])
        aggregate = Aggregator("token-mean", len(rows), int(step.index.output_length[rows].sum()), 1)

        def loss(batch: MicroBatch, values: Tensor) -> Tensor:
            losses, is_clipped = value_loss(values, batch.pad(old_values), batch.pad(returns), config.clip)
            total = config.loss_scale * aggregate(losses, batch.mask)
            step.tally.add("critic/loss", total / len(self._minibatches))
            step.tally.add_mean("critic/vf_clipfrac", is_clipped, batch.mask)
            step.tally.add_mean("critic/value", values, batch.mask)
            return total

        step.tally.norms["critic"].append(self._critic.update(share.batches, loss, rate, pause))
