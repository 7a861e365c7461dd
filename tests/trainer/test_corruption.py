"""Detecting checkpoints whose files have the right size but corrupt contents."""

import shutil
from functools import partial

import pytest
import torch

from megarl.checkpoint.manifest import DamagedCheckpoint, verify_contents
from megarl.checkpoint.megatron_files import MegatronReader, read_metadata
from megarl.cli.convert import convert
from megarl.core.errors import UserError
from megarl.core.records import Notice
from tests.support.checkpoints import as_version_1, flip_bit, flip_tensor_bit, prepare_resume, zero
from tests.support.equality import assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import edit_config, ragged_rows

STEPS = [ragged_rows(seed) for seed in range(3)]
PPO = {"algorithm.name": "ppo", "critic.lr": 2e-3}


@pytest.fixture(scope="module")
def two_steps(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-steps")
    settings = PPO | {"run.steps": 2, "run.save_every": 1, "parallel.tp": 2}
    replay(replay_config(folder, tiny(), settings, STEPS), ranks=2)
    return folder / "run"


@pytest.fixture(params=[1, 3], ids=["version-1", "version-3"])
def run(request, two_steps, tmp_path):
    run = shutil.copytree(two_steps, tmp_path / "run")
    return as_version_1(run) if request.param == 1 else run


def misspell(path, word):
    flip_bit(path, path.read_bytes().index(word) + len(word) - 1)


DAMAGE = {
    "weight": flip_tensor_bit,
    "optimizer": lambda folder: flip_tensor_bit(folder, "optimizer."),
    "critic": lambda folder: flip_tensor_bit(folder / "critic"),
    "second-rank's-shard": lambda folder: zero(folder / "__1_0.distcp"),
    "zeroed-index": lambda folder: zero(folder / ".metadata"),
    "critic's-index": lambda folder: misspell(folder / "critic/.metadata", b"torch.distributed"),
    "shard's-name": lambda folder: misspell(folder / ".metadata", b"__1_0"),
    "format": lambda folder: zero(folder / "metadata.json"),
    "config": lambda folder: zero(folder / "config.json"),
    "tokenizer": lambda folder: zero(folder / "tokenizer.json"),
    "manifest": lambda folder: misspell(folder / "megarl.json", b'"ledger'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_checkpoint_is_skipped_for_the_one_before(damage, run, tiny, tmp_path):
    DAMAGE[damage](run / "checkpoints/step-000002")
    job, notices = prepare_resume(replay_config(tmp_path, tiny(), PPO, STEPS))
    assert job.state.step == 1 and f"skipping a damaged checkpoint: {run}/checkpoints/step-000002" in notices


@pytest.mark.parametrize("run", [1, pytest.param(3, marks=pytest.mark.full)], indirect=True)
def test_a_run_that_skipped_a_corrupt_checkpoint_matches_the_oracle(run, tiny, tmp_path):
    flip_tensor_bit(run / "checkpoints/step-000002")
    events = replay(config := replay_config(tmp_path, tiny(), PPO, STEPS))
    assert [event.warning for event in events if isinstance(event, Notice) and "is corrupt" in event.text] == [True]
    assert_matches_oracle(config, STEPS)
    assert (run / "set-aside/1/checkpoints/step-000002").exists()


def test_the_manifest_notices_a_flipped_bit_anywhere_in_its_tensors_and_state(two_steps, tmp_path):
    checkpoint = shutil.copytree(two_steps / "checkpoints/step-000002", tmp_path / "checkpoint")
    manifest = checkpoint / "megarl.json"
    places = [(manifest, manifest.read_bytes().index(b'"updates": ') + len(b'"updates": '))]
    for path in [*checkpoint.rglob("*.distcp"), *checkpoint.rglob("*metadata*"), checkpoint / "tokenizer.json"]:
        places += [(path, at) for at in (0, 40, path.stat().st_size // 2, -1)]
    for path, at in places:
        flip_bit(path, at)
        with pytest.raises(DamagedCheckpoint, match=path.name):
            verify_contents(checkpoint)
        flip_bit(path, at)
    assert verify_contents(checkpoint) == []


def test_in_version_1_a_flipped_bit_in_a_shard_is_noticed_or_changes_nothing(tiny, tmp_path):
    """Half of a small tensor's bytes are its archive's headers, which no checksum covers."""
    from megarl.checkpoint.shard_check import _Entry, _verify_shard

    convert(str(tiny()), folder := tmp_path / "converted", "megatron")
    reader = MegatronReader(folder, prepare_resume(replay_config(tmp_path, tiny()))[0].model.architecture)
    index, place = next(item for item in read_metadata(folder)[1].items() if "final_layernorm" in item[0].fqn)
    read = partial(reader._read_rows, index, torch.Size([32]), slice(0, 32))
    shard, intact, noticed = folder / place.relative_path, read(), 0
    for at in range(place.offset, place.offset + place.length, 3):
        flip_bit(shard, at)
        try:
            _verify_shard(shard, [_Entry(place.offset, place.length, index.fqn, intact.numel())])
            assert read().equal(intact), at
        except DamagedCheckpoint:
            noticed += 1
        flip_bit(shard, at)
    assert noticed > intact.nbytes / 3


def test_a_changed_config_is_damage_but_an_edited_template_is_not(two_steps, tiny, tmp_path):
    checkpoint = shutil.copytree(two_steps, tmp_path / "run") / "checkpoints/step-000002"
    config = replay_config(tmp_path, tiny(), PPO, STEPS)
    (checkpoint / "chat_template.jinja").write_text("mine")
    job, notices = prepare_resume(config)
    assert job.state.step == 2 and "chat_template.jinja has changed since it was saved" in notices
    edit_config(checkpoint, rms_norm_eps=0.5)
    job, notices = prepare_resume(config)
    assert job.state.step == 1 and "config.json is corrupt" in notices


def test_a_corrupt_checkpoint_is_neither_trained_from_nor_converted(run, tmp_path):
    flip_tensor_bit(checkpoint := run / "checkpoints/step-000002")
    (tmp_path / "new").mkdir()
    with pytest.raises(UserError, match="is corrupt"):
        prepare_resume(replay_config(tmp_path / "new", checkpoint))
    with pytest.raises(UserError, match="is corrupt"):
        convert(str(checkpoint), tmp_path / "converted", "hf")
    assert not (tmp_path / "converted").exists()


def test_resuming_reads_one_checkpoint_once(two_steps, tiny, tmp_path, monkeypatch):
    from megarl.checkpoint import manifest

    checkpoint = shutil.copytree(two_steps, tmp_path / "run") / "checkpoints/step-000002"
    read, crc = [], manifest._crc
    monkeypatch.setattr(manifest, "_crc", lambda path: read.append(path) or crc(path))
    prepare_resume(replay_config(tmp_path, checkpoint, PPO, STEPS))
    assert sorted(path for path in read if path.suffix == ".distcp") == sorted(checkpoint.rglob("*.distcp"))
