"""The layering of the source, and the pages that are made from it."""

import ast
import re

import pytest

from tests.support.commands import ROOT
from tools.write_reference import pages

# Each may import only from those after it, and from the small modules beside them.
LAYERS = [
    "cli", "launch", "loop", "trainer", "rollout", "job", "models",
    "envs", "rewards", "data", "algorithms", "tracking", "config",
]  # fmt: skip
WITHOUT = {
    **{layer: {"megatron", "ray"} for layer in ("envs", "rewards", "data", "algorithms", "tracking")},
    "config": {"megatron", "ray", "torch"},
    "models": {"ray"},
    "trainer": {"ray"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_one_way(layer):
    paths = [*ROOT.glob(f"megarl/{layer}/*.py"), *ROOT.glob(f"megarl/{layer}.py")]
    names = [name for path in paths for name in imports(path)]
    assert paths and not {name[0] for name in names} & WITHOUT.get(layer, set())
    assert not {name[1] for name in names if name[0] == "megarl" and name[1:]} & set(LAYERS[: LAYERS.index(layer)])


def test_generated_pages_are_current():
    assert [path.name for path, text in pages().items() if path.read_text() != text] == [], "run `make docs`"


def test_links_in_the_docs_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
