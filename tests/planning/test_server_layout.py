"""The sizes with which a server splits the model, and those that are refused."""

import pytest

from megarl.core.errors import UserError
from megarl.planning.fit import check_servers
from megarl.planning.server_layout import ServerLayout, server_layout
from tests.planning.shapes import H100, MODEL, MOE


@pytest.mark.parametrize(
    ("settings", "model", "layout"),
    [
        ("rollout.tp=16 rollout.ep=8 rollout.attention_dp=8", MOE, (16, 8, 8)),
        ("rollout.tp=4 rollout.ep=2 rollout.server_args.ep_size=2", MOE, (4, 2, 1)),
        ("rollout.tp=4 rollout.server_args.expert-parallel-size=4", MOE, (4, 4, 1)),
        ("rollout.tp=4 rollout.server_args.ep=2 rollout.server_args.attn_dp_size=2", MODEL, (4, 2, 2)),
    ],
)
def test_the_sizes_come_from_the_keys_or_from_sglangs_own_flags(settings, model, layout, configure):
    check_servers(configure(settings), model, H100)
    assert server_layout(configure(settings)) == ServerLayout(*layout)


@pytest.mark.parametrize(
    ("settings", "model", "message"),
    [
        ("rollout.tp=4 rollout.ep=8", MOE, "rollout.ep=8 must divide rollout.tp=4. Valid: 1, 2, 4"),
        ("rollout.tp=4 rollout.attention_dp=3", MOE, "rollout.attention_dp=3 must divide"),
        ("rollout.tp=2 rollout.ep=2", MODEL, "needs a model with experts"),
        ("rollout.tp=2 rollout.attention_dp=2", MODEL, "needs a model with experts"),
        ("rollout.tp=16 rollout.ep=8", MOE, "rollout.tp=16 cannot split 8 heads"),
        ("rollout.tp=32 rollout.ep=8 rollout.attention_dp=2", MOE, "leaves 16 GPUs.*Valid: 4, 8, 16, 32"),
        ("rollout.tp=16 rollout.ep=16 rollout.attention_dp=2", MOE, "cannot split 8 experts.*Valid: 2, 4, 8"),
        ("rollout.tp=6 rollout.attention_dp=3", MOE, "SGLang cannot split 8 experts of 256"),
        ("rollout.tp=4 rollout.ep=2 rollout.server_args.ep_size=4", MOE, "contradicts rollout.ep=2"),
        ("rollout.tp=4 rollout.ep=2 rollout.server_args.moe_a2a_backend=deepep", MOE, "Set rollout.ep=4"),
    ],
)
def test_sizes_that_sglang_cannot_run_are_refused(settings, model, message, configure):
    with pytest.raises(UserError, match=message):
        check_servers(configure(settings), model, H100)
