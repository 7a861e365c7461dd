"""`rollout.server_args` is checked against the real SGLang parser."""

import pytest

from megarl.core.errors import RunError, UserError
from megarl.launch.server_args import check_server_args, sglang_flags
from megarl.planning.server_layout import ALL_TO_ALL_BACKENDS, EXPERT_PLACEMENT_FLAGS, SIZE_FLAGS

pytestmark = pytest.mark.xdist_group("sglang flags")  # One worker then imports SGLang for all of them.


def test_flags_are_accepted_under_every_name_that_sglang_gives_them():
    check_server_args(["mem_fraction_static", "--page-size", "fp8_gemm_backend", "no_enable_tf32_matmul"])
    assert sglang_flags()["fp8_gemm_backend"] == "fp8_gemm_runner_backend"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mem_fraction", "not an SGLang flag. Did you mean mem_fraction_static"),
        ("fp8_gemm_runner_backend", "Did you mean fp8_gemm_backend"),  # A field of ServerArgs, but no flag.
        ("tensor-parallel-size", "Set rollout.tp"),
        ("data_parallel_size", "megarl depends on its value"),  # An alias of dp_size.
        ("config", "megarl depends on its value"),
    ],
)
def test_an_unknown_or_reserved_flag_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        check_server_args([name])


def test_the_rendezvous_is_reserved_only_for_a_server_that_spans_nodes():
    check_server_args(["nccl_init_addr", "node_rank"])
    with pytest.raises(UserError, match="megarl depends on its value"):
        check_server_args(["nccl_init_addr"], spans_nodes=True)


def test_megarl_knows_every_way_to_set_a_servers_sizes(sglang_source):
    flags = sglang_flags()
    for names in SIZE_FLAGS.values():
        assert set(names) == {name for name, argument in flags.items() if argument == names[0]}
    assert set(EXPERT_PLACEMENT_FLAGS) == {name for name in flags if flags[name] in EXPERT_PLACEMENT_FLAGS}
    rules = sglang_source("arg_groups/overrides.py", "_A2A_EP_SPANNING_BACKENDS")
    assert set(ALL_TO_ALL_BACKENDS) == rules._A2A_EP_SPANNING_BACKENDS


def test_a_broken_sglang_is_reported_and_does_not_turn_the_check_off(tmp_path, monkeypatch):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/__init__.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(RunError, match="a broken installation"):
        sglang_flags.__wrapped__()
