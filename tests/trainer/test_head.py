"""The chunked log-prob head."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from megarl.platform.accumulation import add_embedding_gradient
from megarl.platform.torch_patches import onednn_matmul
from megarl.trainer.head import Head
from megarl.trainer.head_check import kernel_error
from megarl.trainer.logit_kernels import TORCH_KERNELS, compiled_kernels
from tests.support.equality import replay_config
from tests.support.ranks import replay_on_this_rank, run_ranks
from tests.support.tiny import VOCABULARY

NO_GPU = not torch.cuda.is_available()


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


def test_the_weights_gradient_is_added_to_the_main_gradient_and_only_earlier_chunks_are_recomputed():
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 6, requires_grad=True) for rows in (23, 40))
    head, targets = Head(37, 0.6, chunk=20), torch.randint(37, (23,))
    (expected,) = torch.autograd.grad(head(hidden, weight, targets)[0].sum(), weight)
    weight.main_grad = torch.ones_like(weight)
    with FlopCounterMode(display=False) as flops:
        logprobs, _ = head(hidden.detach(), weight, targets)
        forward = flops.get_total_flops()
        (given,) = torch.autograd.grad(logprobs.sum(), weight)
    torch.testing.assert_close(weight.main_grad, 1 + expected)
    assert given._is_zerotensor() and weight.grad_added_to_main_grad
    assert flops.get_flop_counts()["Global"][torch.ops.aten.mm] == forward * (23 + 23 + 3) // 23


def test_an_embeddings_gradient_is_added_by_row():
    ids, grad, total = torch.tensor([[3, 1, 3, 3, 0]]), torch.randn(1, 5, 4), torch.ones(6, 4)
    add_embedding_gradient(ids, grad, total)
    torch.testing.assert_close(total, 1 + torch.nn.functional.one_hot(ids[0], 6).T.float() @ grad[0])


def _compiled_errors(device, vocabulary):
    kernels, device = compiled_kernels(), torch.device(device)
    errors = [kernel_error(kernels, vocabulary, 0.7, dtype, device) for dtype in (torch.float32, torch.bfloat16)]
    # Another number of positions must not compile again, or a run would reach the compiler's limit.
    with torch.compiler.set_stance("fail_on_recompile"):
        for positions in (2, 64, 301, 777):
            hidden, weight = (torch.randn(n, 8, device=device, requires_grad=True) for n in (positions, vocabulary))
            targets = torch.zeros(positions, dtype=torch.long, device=device)
            Head(vocabulary, 0.7, 300, kernels=kernels)(hidden, weight, targets)[0].sum().backward()
    return errors


@pytest.mark.parametrize(
    ("device", "vocabulary"),
    [
        pytest.param("cpu", 1001, marks=pytest.mark.full),
        pytest.param("cuda", 151936, marks=[pytest.mark.gpu, pytest.mark.skipif(NO_GPU, reason="needs a GPU")]),
    ],
)
def test_the_compiled_kernels_follow_the_torch_form(device, vocabulary, monkeypatch):
    monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        in_float32, in_bfloat16 = pool.submit(_compiled_errors, device, vocabulary).result()
    assert 0 < in_float32 < 1e-5 and in_bfloat16 < 0.01


def test_the_start_up_check_catches_a_gradient_that_lacks_the_entropys_term():
    def without_entropy(logits, columns, terms, temperature, _, dtype):
        return TORCH_KERNELS.gradient(logits, columns, terms, temperature, False, dtype)

    arguments = 100, 0.7, torch.float32, torch.device("cpu")
    assert kernel_error(TORCH_KERNELS, *arguments) == 0
    assert kernel_error(replace(TORCH_KERNELS, gradient=without_entropy), *arguments) > 0.1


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
