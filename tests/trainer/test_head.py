"""The chunked log-prob head."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megarl.platform.torch_patches import onednn_matmul
from megarl.trainer.head import Head
from tests.support.equality import replay_config
from tests.support.ranks import replay_on_this_rank, run_ranks
from tests.support.tiny import VOCABULARY


@pytest.mark.parametrize("with_entropy", [True, False])
def test_values_and_gradients_equal_dense_logits(with_entropy):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 6, dtype=torch.float64, requires_grad=True) for rows in (23, 40))
    targets, scales = torch.randint(37, (23,)), torch.randn(2, 23, dtype=torch.float64)
    dense = (hidden @ weight[:37].T / 0.6).log_softmax(-1)
    sides = Head(37, 0.6, chunk=5)(hidden, weight, targets), (dense[range(23), targets], -(dense.exp() * dense).sum(-1))
    torch.testing.assert_close(*sides)
    losses = [logprobs @ scales[0] + (entropy @ scales[1] if with_entropy else 0) for logprobs, entropy in sides]
    torch.testing.assert_close(*(torch.autograd.grad(loss, [hidden, weight]) for loss in losses))


class LogitRows(TorchDispatchMode):
    """The most rows of any tensor that is as wide as the vocabulary."""

    most = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.shape[-1:] == (VOCABULARY,) and tensor._base is None:
                self.most = max(self.most, tensor.numel() // VOCABULARY)
        return result


def _most_logit_rows(config):
    with LogitRows() as watch:
        replay_on_this_rank(config, 1, None)
    return watch.most


def test_no_more_logits_exist_than_those_of_one_chunk(tiny, tmp_path):
    rows = [{"group": 0, "prompt_ids": [1] * 200, "output_ids": [n] * 90, "reward": n} for n in range(4)]
    settings = {"train.head_chunk": 40, "algorithm.entropy_coef": 0.1, "algorithm.kl_coef": 0.1}
    assert run_ranks(1, _most_logit_rows, replay_config(tmp_path, tiny(), settings, [rows])) == [40]


@pytest.mark.parametrize("rows", [0, 1, 37])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_the_cpus_faster_matmul_is_exact_for_any_layout(rows, transposed):
    torch.manual_seed(0)
    pair = torch.randn(rows, 300), torch.randn(300, 500)
    left, right = (x.T.contiguous().T if flip else x for x, flip in zip(pair, transposed, strict=True))
    for columns in (slice(None), slice(0, None, 2), slice(3)):
        exact = left.double() @ right[:, columns].double()
        torch.testing.assert_close(onednn_matmul(left, right[:, columns]).double(), exact, rtol=0, atol=1e-4)
