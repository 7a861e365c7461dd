"""Saving checkpoints, deleting old ones and resuming, on replayed rollouts."""

import json
import os
import pickle
import resource
import shutil

import pytest
import torch

from megarl.core.errors import RunError, UserError
from megarl.core.records import Notice
from tests.support.equality import assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import ragged_rows, read_jsonl

STEPS = [ragged_rows(seed) for seed in range(4)]
COSINE = {"optim.schedule": "cosine", "optim.warmup_steps": 1, "optim.decay_steps": 4}
RATES = [3e-3, 3e-3, 2.25e-3, 0.75e-3]
FIXED = {"checkpoint.optimizer_format": "fixed_layout"}
OFFLOAD = {"train.offload_optimizer": True}
full = pytest.mark.full


def run(folder, model, settings=None, ranks=1, inject=None):
    config = replay_config(folder, model, COSINE | (settings or {}), STEPS)
    events = replay(config, ranks, inject)
    return config, "\n".join(event.text for event in events if isinstance(event, Notice))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def two_steps(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-steps")
    run(folder, tiny(), {"run.steps": 2, "run.save_every": 1})
    return folder / "run"


@pytest.fixture
def started(two_steps, tmp_path):
    return shutil.copytree(two_steps, tmp_path / "run")


@pytest.mark.parametrize(
    ("family", "before", "after", "settings"),
    [
        ("llama", (2, {"tp": 2}), (2, {"pp": 2}), {"algorithm.kl_coef": 0.3}),
        ("qwen3_moe", (2, {"ep": 2}), (1, {}), {}),
        ("qwen3_moe", (3, {}), (4, {"ep": 2, "tp": 2}), FIXED),
        pytest.param("qwen2", (2, {"pp": 2, "vpp": 2}), (4, {"tp": 2}), OFFLOAD, marks=full),
        pytest.param("llama", (4, {"tp": 2}), (3, {}), FIXED, marks=full),
        pytest.param("qwen3", (3, {}), (4, {"tp": 4}), {}, marks=full),
        pytest.param("qwen3", (4, {"tp": 4}), (4, {"cp": 2, "pp": 2}), {}, marks=full),
        pytest.param("qwen3_moe", (2, {"tp": 2}), (4, {"ep": 2, "pp": 2}), OFFLOAD, marks=full),
        pytest.param("qwen3_moe", (4, {"ep": 2}), (4, {"ep": 4, "tp": 2}), {}, marks=full),
        pytest.param("llama", (2, {"pp": 2, "vpp": 2}), (4, {"pp": 2, "vpp": 2}), FIXED | OFFLOAD, marks=full),
        pytest.param("qwen3_moe", (4, {"tp": 2, "pp": 2}), (3, {}), {"algorithm.advantage": "gae"}, marks=full),
    ],
)
def test_resuming_on_another_layout_matches_an_unbroken_oracle(family, before, after, settings, tiny, tmp_path):
    for (ranks, sizes), steps in ((before, 2), (after, 4)):
        layout = {f"parallel.{name}": size for name, size in sizes.items()}
        config, notices = run(tmp_path, tiny(family), settings | layout | {"run.steps": steps}, ranks)
    assert "resuming from" in notices and "changed run.steps: 2 -> 4" in notices
    lines, _ = assert_matches_oracle(config, STEPS, RATES)
    assert [line["train/lr"] for line in lines] == pytest.approx(RATES)


@pytest.mark.parametrize("settings", [{"model.dtype": "bfloat16"} | OFFLOAD, FIXED])
def test_resuming_is_bit_exact(settings, tiny, tmp_path):
    run(tmp_path / "whole", tiny(), settings, 2)
    for steps in (1, 4):
        run(tmp_path / "broken", tiny(), settings | {"run.steps": steps}, 2)
    assert contents(tmp_path / "whole/run/hf") == contents(tmp_path / "broken/run/hf")


def test_the_newest_and_the_best_are_kept_with_snapshots(tiny, tmp_path):
    keeping = {"checkpoint.keep": 1, "checkpoint.best_metric": "train/updates", "checkpoint.best_mode": "min"}
    run(tmp_path, tiny(), keeping | {"run.save_minutes": 1e-9, "checkpoint.hf_every": 2, "run.steps": 3})
    assert names(tmp_path / "run/checkpoints") == ["step-000001", "step-000003"]
    run(tmp_path, tiny(), keeping | {"checkpoint.hf_every": 2})
    assert names(tmp_path / "run/checkpoints") == ["step-000001", "step-000004"]
    assert names(tmp_path / "run/snapshots") == ["step-000002", "step-000004"]
    assert contents(tmp_path / "run/snapshots/step-000004") == contents(tmp_path / "run/hf")
    assert {"config.json", "tokenizer.json", "chat_template.jinja"} < {*names(tmp_path / "run/checkpoints/step-000004")}


def truncate(checkpoint):
    os.truncate(checkpoint / "__0_0.distcp", 1000)


def test_a_damaged_checkpoint_is_set_aside_with_all_that_followed_the_intact_one(started, tiny, tmp_path):
    truncate(started / "checkpoints/step-000002")
    with (started / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')
    (started / "checkpoints/.step-000003.partial").mkdir()
    config, notices = run(tmp_path, tiny())
    assert "__0_0.distcp is truncated" in notices and "resuming from" in notices
    assert_matches_oracle(config, STEPS, RATES)
    assert names(started / "set-aside/1/checkpoints") == ["step-000002"]
    assert [line["step"] for line in read_jsonl(started / "set-aside/1/metrics.jsonl")] == [2]


def newer_format(folder):
    path = folder / "checkpoints/step-000002/megarl.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 6}))


def truncate_all(folder):
    for checkpoint in folder.glob("checkpoints/*"):
        truncate(checkpoint)


@pytest.mark.parametrize(
    ("damage", "settings", "family", "message"),
    [
        (newer_format, {}, "llama", "format version 6.*Upgrade megarl"),
        (truncate_all, {}, "llama", "No checkpoint is intact"),
        (None, {"run.seed": 1}, "llama", "run.seed was 0 and is 1"),
        (None, {"run.steps": 1}, "llama", "already at step 2"),
        (None, {}, "qwen3", "model.path has different contents"),
    ],
)
def test_what_cannot_be_resumed_is_refused_and_left_alone(damage, settings, family, message, started, tiny, tmp_path):
    if damage:
        damage(started)
    before = contents(started)
    with pytest.raises(UserError, match=message):
        run(tmp_path, tiny(family), settings)
    assert contents(started) == before


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["index", "entry"])
def test_loading_runs_no_code(place, started, tiny, tmp_path):
    checkpoint, proof = started / "checkpoints/step-000002", tmp_path / "ran"
    index = pickle.loads((checkpoint / ".metadata").read_bytes())
    if place == "index":
        index.planner_data = MakesFolder(proof)
    else:
        torch.save([MakesFolder(proof)], checkpoint / "extra")
        (stored,) = [info for key, info in index.storage_data.items() if key.fqn.startswith("common_state")]
        stored.relative_path, stored.offset, stored.length = "extra", 0, (checkpoint / "extra").stat().st_size
    (checkpoint / ".metadata").write_bytes(pickle.dumps(index))
    manifest = json.loads((checkpoint / "megarl.json").read_text())
    (checkpoint / "megarl.json").write_text(json.dumps(manifest | {"files": {}}))
    with pytest.raises(UserError, match=r"could run code|more than plain data"):
        run(tmp_path, tiny())
    assert not proof.exists()


def fill_disk(stop):
    """Writes past 50 kB fail on the last rank alone, as they would on its full disk."""
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@pytest.mark.parametrize("settings", [{}, {"checkpoint.final": False}], ids=["checkpoint", "export"])
def test_a_full_disk_leaves_the_last_good_files_untouched(settings, started, tiny, tmp_path):
    before = contents(started / "checkpoints"), contents(started / "hf")
    with pytest.raises(RunError, match="the disk or the quota is full"):
        run(tmp_path, tiny(), settings | {"parallel.pp": 2}, 2, fill_disk)
    assert (contents(started / "checkpoints"), contents(started / "hf")) == before
    assert not list(started.rglob("*.partial"))


def test_a_bad_file_later_on_loses_no_finished_step(tiny, tmp_path):
    with pytest.raises(UserError, match=r"step-000003\.jsonl, line 1"):
        replay(replay_config(tmp_path, tiny(), steps=[*STEPS[:2], [{"group": 0}]]))
    assert names(tmp_path / "run/checkpoints") == ["step-000002"]


def test_files_that_megarl_did_not_write_are_set_aside_not_replaced(tiny, tmp_path):
    (tmp_path / "run/hf").mkdir(parents=True)
    mine = {"config.yaml": "mine", "metrics.jsonl": "mine\n", "hf/notes": "mine"}
    for name, text in mine.items():
        (tmp_path / "run" / name).write_text(text)
    (tmp_path / "run/.notes.partial").touch()
    run(tmp_path, tiny(), {"run.steps": 1})
    assert (tmp_path / "run/.notes.partial").exists()
    assert {name: (tmp_path / "run/set-aside/1" / name).read_text() for name in mine} == mine
