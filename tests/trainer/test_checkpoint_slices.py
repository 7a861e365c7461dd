"""Each rank writes and reads only its own slices of a checkpoint, also of one in format version 2."""

import json
from functools import partial

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from megarl.core.errors import RunError, UserError
from tests.support import oracle
from tests.support.equality import assert_matches_oracle
from tests.support.version_2 import save_as_version_2
from tests.trainer.test_checkpoints import FIXED, RATES, STEPS, run

full = pytest.mark.full
BFLOAT16, CRITIC = {"model.dtype": "bfloat16"}, {"algorithm.advantage": "gae"}


def stored_tensors(folder):
    """Read every tensor with torch's own loader."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    entries = {key: entry for key, entry in entries.items() if isinstance(entry, dcp.TensorStorageMetadata)}
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def test_the_slices_make_up_the_tensors_that_megatron_gathers(tiny, tmp_path):
    model = tiny("qwen3_moe", vocab_size=262, tie_word_embeddings=True)  # Megatron would also store padding.
    settings = BFLOAT16 | CRITIC | {"parallel.tp": 2, "parallel.ep": 2, "run.steps": 1}
    run(tmp_path / "2", model, settings, 4, save_as_version_2)
    run(tmp_path / "3", model, settings, 4)
    for name in ("", "critic"):
        old, new = (stored_tensors(tmp_path / version / "run/checkpoints/step-000001" / name) for version in "23")
        torch.testing.assert_close(new, old, rtol=0, atol=0)
    for version in (2, 3):
        manifest = json.loads((tmp_path / f"{version}/run/checkpoints/step-000001/megarl.json").read_text())
        assert manifest["format_version"] == version


@pytest.mark.parametrize(
    ("before", "after", "settings"),
    [
        ((2, {"parallel.tp": 2}), (3, {}), CRITIC),
        pytest.param((2, {"parallel.ep": 2}), (4, {"parallel.ep": 2}), FIXED, marks=full),
    ],
)
def test_version_2_resumes_and_matches_the_oracle(before, after, settings, tiny, tmp_path):
    run(tmp_path, tiny("qwen3_moe"), settings | before[1] | {"run.steps": 2}, before[0], save_as_version_2)
    config, notices = run(tmp_path, tiny("qwen3_moe"), settings | after[1], after[0])
    assert "resuming from" in notices
    assert_matches_oracle(config, STEPS, RATES)


def test_a_fixed_layout_of_version_2_names_the_layout_that_it_needs(tiny, tmp_path):
    run(tmp_path, tiny(), FIXED | {"run.steps": 1}, 1, save_as_version_2)
    with pytest.raises(UserError, match=r"resumes only with parallel\.tp=1"):
        run(tmp_path, tiny(), FIXED | {"parallel.tp": 2}, 2)


def measure_loading(folder, stop):
    """Record the bytes that this process reads for its optimizer, and the most that torch holds meanwhile."""
    from megarl.loop import run as loop

    load = loop.load_optimizers

    def measured(*arguments):
        process = psutil.Process()
        with torch.profiler.profile(profile_memory=True) as profile:
            before = process.io_counters().read_chars
            load(*arguments)
            read = process.io_counters().read_chars - before
        changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        held = torch.tensor([event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max()
        (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps([read, int(held)]))

    loop.load_optimizers = measured


@pytest.mark.parametrize("inject", [None, pytest.param(save_as_version_2, marks=full)], ids=["version 3", "version 2"])
def test_a_rank_writes_reads_and_holds_only_its_share(inject, tiny, tmp_path):
    model = tiny("qwen2", hidden_size=256, intermediate_size=1024)
    sizes = [tensor.nbytes for tensor in oracle.read_tensors(model).values()]
    run(tmp_path, model, {"run.steps": 1}, 3, inject)
    if not inject:  # The weights and two moments.
        written = [path.stat().st_size for path in tmp_path.glob("run/checkpoints/*/*.distcp")]
        assert written == pytest.approx([3 * sum(sizes) / 3] * 3, rel=0.02)
    run(tmp_path, model, {"run.steps": 1}, 4, partial(measure_loading, tmp_path))
    for rank in range(4):
        read, held = json.loads((tmp_path / f"{rank}.json").read_text())
        assert 0.99 <= read / (2 * sum(sizes) / 4) <= 1.1, "two moments, and the index and the archives' headers"
        assert 0 < held <= 2 * max(sizes), "a slice of one weight, and the rows that it is filled from"


def test_every_replica_of_a_float32_run_gets_the_master_weights_of_a_bfloat16_one(tiny, tmp_path):
    run(tmp_path, tiny(), BFLOAT16 | {"run.steps": 1})
    (tmp_path / "run/.hf-step").unlink()
    run(tmp_path, tiny(), {"run.steps": 1}, 2)  # It only exports rank 0's weights.
    masters = oracle.saved_moments(tmp_path / "run/checkpoints/step-000001", "param")
    torch.testing.assert_close(oracle.read_tensors(tmp_path / "run/hf"), masters, rtol=0, atol=0)


@full
def test_a_bfloat16_run_takes_float32_weights_as_its_masters(tiny, tmp_path):
    run(tmp_path, tiny(), {"run.steps": 1})
    weights = {name: tensor.clone() for name, tensor in oracle.read_tensors(tmp_path / "run/hf").items()}
    run(tmp_path, tiny(), BFLOAT16 | {"run.steps": 2, "optim.lr": 0}, 2)
    masters = oracle.saved_moments(tmp_path / "run/checkpoints/step-000002", "param")
    torch.testing.assert_close(masters, weights, rtol=0, atol=0)


def forget_a_slice(stop):
    from megarl.trainer.checkpointing import saving

    slices = saving.slices_to_save
    saving.slices_to_save = lambda learner: list(slices(learner))[:-1]


def test_a_checkpoint_with_a_gap_is_not_published(tiny, tmp_path):
    with pytest.raises(RunError, match="do not cover it exactly once"):
        run(tmp_path, tiny(), {"run.steps": 1}, 1, forget_a_slice)
    assert not list(tmp_path.glob("run/checkpoints/*"))


def write_where_rank_0_cannot_see(stop):
    from megarl.trainer.checkpointing import saving

    checksums = saving.file_checksums

    def vanishing(folder, paths):
        found = checksums(folder, paths)
        for path in paths if torch.distributed.get_rank() else ():
            path.unlink()
        return found

    saving.file_checksums = vanishing


def test_a_checkpoint_is_not_published_without_a_shard_that_a_rank_reported(tiny, tmp_path):
    with pytest.raises(RunError, match=r"__1_0\.distcp"):
        run(tmp_path, tiny(), {"run.steps": 1}, 2, write_where_rank_0_cannot_see)
    assert not list(tmp_path.glob("run/checkpoints/*"))
