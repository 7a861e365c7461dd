import ast
import functools
import importlib.util
import os
import sys
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

# Tests run side by side, and each starts several processes.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import pytest

from tests.support.tiny import write_tiny_model

pytest.register_assert_rewrite("tests.support.equality")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Give the folder of a tiny random model, by family and config changes. Tests must not change it."""

    @functools.cache
    def folder(family="llama", **changes):
        return write_tiny_model(tmp_path_factory.mktemp(family), family, **changes)

    return folder


@pytest.fixture(scope="session")
def sample_data():
    if not os.environ.get("MEGARL_SAMPLE_DATA"):
        pytest.skip("MEGARL_SAMPLE_DATA is not set")
    return Path(os.environ["MEGARL_SAMPLE_DATA"])


@pytest.fixture
def services(monkeypatch):
    from tests.support.services import KEYS, Services

    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    for name in ("JUDGE_URL", "SUMMARY_URL", "SEARCH_PROVIDER"):
        monkeypatch.delenv(name, raising=False)
    with Services() as running:
        yield running


@pytest.fixture(scope="session")
def sglang_source():
    """Load definitions from a file of SGLang, whose quantisation modules cannot be imported without a GPU."""

    def load(file, *names):
        text = (Path(importlib.util.find_spec("sglang").origin).parent / "srt" / file).read_text()
        found, scope = {}, {"MappingProxyType": MappingProxyType, "text": text}
        for node in ast.parse(text).body:
            name = getattr(node, "name", None) or ast.unparse(node).partition(" =")[0].partition(":")[0]
            found[name] = node
            found |= {f"{name}.{n.name}": n for n in getattr(node, "body", []) if isinstance(n, ast.FunctionDef)}
        for name in names:
            exec("from __future__ import annotations\n" + ast.unparse(found[name]).removeprefix("@classmethod"), scope)
        return SimpleNamespace(**scope)

    return load


@pytest.fixture
def own_imports(tmp_path, monkeypatch):
    """Keep the files that a test loads as plug-ins from being found by later tests' imports."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
