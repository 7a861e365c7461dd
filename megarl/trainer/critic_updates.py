"""PPO's critic on one rollout: per-token advantages and returns, and the critic's own optimizer steps."""

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megarl.algorithms.advantages.gae import token_rewards, value_loss, whitening, whitening_scale
from megarl.algorithms.aggregation import Aggregator
from megarl.algorithms.methods import make_critic_estimator
from megarl.config.schema import Config
from megarl.core.errors import RunError
from megarl.core.records import Floats
from megarl.trainer.batching.microbatch import MicroBatch
from megarl.trainer.learner import Learner
from megarl.trainer.per_token_store import PerTokenStore, is_last_stage
from megarl.trainer.step_data import LocalBatch, MiniBatch, StepData


class CriticUpdates:
    """Estimates a rollout's advantages with the critic, and trains the critic on the returns."""

    def __init__(
        self, data: StepData, critic: Learner, config: Config, local: LocalBatch, token_kl: dict[int, Floats]
    ) -> None:
        """Run the critic without gradients, and compute the returns and the whitened advantages.

        `local` is this rank's part of all the rows that have output tokens. `token_kl` has each token's old log-prob
        minus its reference log-prob, by row, or is empty if the rewards have no KL penalty.
        """
        if data.output_tokens == 1:
            raise RunError("Advantages cannot be whitened over one token. Use more prompts or samples.")
        self._data, self._critic, self._config = data, critic, config
        self._estimator = make_critic_estimator(config.algorithm)
        row_sets = data.split(config.critic.minibatch_rows or config.train.minibatch_rows)
        self.minibatches = [
            MiniBatch(rows, number, pass_number, is_for_critic=True)
            for pass_number in range(config.train.passes)
            for number, rows in enumerate(row_sets)
        ]

        self.values = data.forward(critic.runner, local)
        values = self.values.local_values
        advantages = {row: self._estimate(row, values[row], token_kl.get(row)) for row in values}
        self._returns = PerTokenStore(data.index, local.plan, {row: advantages[row] + values[row] for row in values})
        self.advantages = PerTokenStore(data.index, local.plan, self._whiten(advantages))

    def update(self, minibatch: MiniBatch, lr: float) -> None:
        """Take one optimizer step of the critic on a mini-batch."""
        data, config, rows = self._data, self._config.critic, minibatch.rows
        local = data.distribute(rows[data.index.output_length[rows] > 0])
        old_values, returns = self.values.fetch(local.plan), self._returns.fetch(local.plan)
        aggregate = Aggregator("token-mean", len(rows), int(data.index.output_length[rows].sum()), 1)

        def loss(batch: MicroBatch, values: Tensor) -> Tensor:
            losses, is_clipped = value_loss(values, batch.pad(old_values), batch.pad(returns), config.clip)
            total = config.loss_scale * aggregate(losses, batch.mask)
            data.metrics.add("critic/loss", total / len(self.minibatches))
            data.metrics.add_mean("critic/vf_clipfrac", is_clipped, batch.mask)
            data.metrics.add_mean("critic/value", values, batch.mask)
            return total

        microbatches = data.microbatches(local, self._critic.model)
        data.metrics.grad_norms["critic"].append(self._critic.update(microbatches, loss, lr))

    def _estimate(self, row: int, values: Floats, kl: Floats | None) -> Floats:
        """Return one row's advantages before whitening, [output tokens]."""
        data, algorithm = self._data, self._config.algorithm
        if kl is None:
            kl = np.zeros_like(values)
        else:
            data.metrics.add("train/reward_kl", float(kl.mean()) / len(data.nonempty_rows))
        rewards = token_rewards(data.index.reward[row], kl, algorithm.kl_reward)
        return self._estimator(rewards, values, algorithm)

    def _whiten(self, advantages: dict[int, Floats]) -> dict[int, Floats]:
        """Normalise this rank's advantages by the mean and standard deviation over the whole rollout's tokens."""
        if not (is_last_stage() and self._data.output_tokens):
            return advantages
        scale = whitening_scale(self._data.index.reward)  # It keeps squares from overflowing, and cancels below.
        scaled = {row: values * scale for row, values in advantages.items()}
        sums = [sum(float((values**power).sum()) for values in scaled.values()) for power in (1, 2)]
        totals = torch.tensor(sums, dtype=torch.float64)
        dist.all_reduce(totals, group=parallel_state.get_data_parallel_group_gloo())
        mean, std = whitening(self._data.output_tokens, *totals.tolist())
        return {row: (values - mean) / std for row, values in scaled.items()}
