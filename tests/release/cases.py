"""Repeats a command that a release ran, and compares its outputs with that release's."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import megarl
from tests.support.tiny import read_jsonl

# Another CPU's kernels round differently, by about 1e-6. One optimizer step moves a weight by about 1e-2.
TOLERANCE = {"rel": 1e-3, "abs": 1e-4}
MACHINE_DEPENDENT = ("time/", "speed/", "memory/")


def repeat_case(workspace, name, *overrides, torchrun=None):
    """Run the case's command in `workspace`, check every output that the release recorded, and return the log."""
    expected = workspace / "expected" / name
    command = json.loads((expected / "command.json").read_text())
    log = megarl(*command["arguments"], *overrides, torchrun=torchrun or command["torchrun"], cwd=workspace)
    recorded = [path for path in expected.glob("*/**/*") if path.is_file()]
    assert recorded
    for path in recorded:
        assert_same_file(workspace / path.relative_to(expected), path, ignore=("parallel/",) if torchrun else ())
    return log


def assert_same_file(actual, expected, ignore=()):
    if expected.suffix == ".safetensors":
        torch.testing.assert_close(read_weights(actual.parent), load_file(expected), rtol=0, atol=TOLERANCE["abs"])
    elif expected.suffix == ".jsonl":
        assert_contains(read_jsonl(actual), read_jsonl(expected), expected.name, (*MACHINE_DEPENDENT, *ignore))
    else:  # An evaluation's results. Its warnings may be reworded, and test_surface.py covers the config.
        assert_contains(
            json.loads(actual.read_text()), json.loads(expected.read_text()), expected.name, ("config", "warnings")
        )


def assert_contains(actual, expected, where, ignore):
    """Compare JSON values. `actual` may have more keys, and a key that starts with one of `ignore` need only exist."""
    if isinstance(expected, dict):
        assert expected.keys() - actual.keys() == set(), f"missing from {where}"
        for key, value in expected.items():
            is_our_prompt = key == "content" and expected.get("role") == "system" and "Your tools:" in value
            if key == "format_version":  # What is written today may be in a newer format, which only adds keys.
                assert actual[key] >= value, where
            elif not key.startswith(ignore) and not is_our_prompt:
                assert_contains(actual[key], value, f"{where}[{key!r}]", ignore)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{where}[{index}]", ignore)
    else:
        assert actual == (pytest.approx(expected, **TOLERANCE) if isinstance(expected, float) else expected), where


def read_weights(folder):
    """Return all tensors of a Hugging Face folder, however they are split into files."""
    weights = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    assert weights, f"{folder} has no weights"
    return weights
