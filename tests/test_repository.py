"""The manual agrees with the repository: its links, paths, keys, floor plan and generated pages are current.

The order of imports between folders is checked by import-linter, which `make lint` runs.
"""

import dataclasses
import re
import tomllib

import pytest

import megarl
from megarl.core.records import Problem, Sampling
from tests.support.commands import ROOT
from tests.support.pages import PAGES, anchors, code_blocks, inline_code, links, page_name, section
from tools.write_reference import pages

each_page = pytest.mark.parametrize("page", PAGES, ids=page_name)
PACKAGES = sorted(path.parent.relative_to(ROOT / "megarl") for path in ROOT.glob("megarl/*/**/__init__.py"))


def source_files(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".sh", ".yaml")]


def resolves(folder, link):
    """Return whether a relative link names a file that exists, and one of its headings if it has an anchor."""
    file, _, anchor = link.partition("#")
    return (folder / file).exists() and (not anchor or anchor in anchors(folder / file))


def test_generated_pages_are_current():
    assert [path.name for path, text in pages().items() if path.read_text() != text] == [], "run `make docs`"


@each_page
def test_links_and_their_anchors_resolve(page):
    with_file = [page.name + link if link.startswith("#") else link for link in links(page)]
    assert [link for link in with_file if not resolves(page.parent, link)] == []


def test_pages_that_the_source_points_to_exist():
    texts = [path.read_text() for path in source_files("megarl", "tools", "examples", "conf")]
    named = {link for text in texts for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", text)}
    assert named and [link for link in named if not resolves(ROOT, link)] == []


@each_page
def test_source_paths_exist(page):
    """A path may start at the repository's root or, for a Python file, inside megarl/. Capitals are a placeholder."""
    code = "\n".join([*inline_code(page), *code_blocks(page)])
    from_root = re.findall(r"(?<![\w/.-])(?:megarl|tests|tools|examples|conf|docs)/[\w/.*-]*[\w/*]", code)
    in_package = re.findall(rf"(?<![\w/.-])(?:{'|'.join(map(str, PACKAGES))})/[\w/]+\.py", code)
    paths = [*from_root, *(f"megarl/{path}" for path in in_package)]
    assert [path for path in paths if path.islower() and not any(ROOT.glob(path))] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "verl.md"], ids=page_name)
def test_config_keys_exist(page):
    config = dataclasses.asdict(megarl.load_config("quickstart"))
    named = [re.match(r"([a-z0-9]+)\.(\w+)(?:=|$)", code) for code in inline_code(page)]
    file_suffixes = ("py", "yaml", "json", "jsonl", "log", "safetensors")
    keys = [found.groups() for found in named if found and found[1] in config and found[2] not in file_suffixes]
    assert [f"{name}.{key}" for name, key in keys if key not in config[name] and name != "tasks"] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert [page_name(page) for page in PAGES[1:] if page not in listed] == []


def test_nothing_uses_a_label_that_the_repository_does_not_explain():
    label = re.compile(r"(?i:pitfall[ _-]?\d+)|\bD\d{1,2}\b|\btest_(?:\w+_)?[dD]\d{1,2}_|\b[Ii]ssue #?\d+")
    files = [*PAGES, *source_files("megarl", "tools", "examples", "conf", "tests")]
    assert {page_name(path): found for path in files if (found := label.findall(path.read_text()))} == {}


def test_the_floor_plan_has_every_folder_in_the_order_that_imports_are_held_to():
    plan = section(ROOT / "docs/architecture.md", "## The floor plan")
    listed = re.findall(r"(?m)^\| `([\w/]+)` \|", plan)
    assert sorted(listed) == sorted(f"{package}/" for package in PACKAGES)
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    assert list(dict.fromkeys(path.split("/")[0] for path in listed)) == contracts[0]["layers"]


@pytest.mark.parametrize("name", [*megarl.__all__, "Problem", "Sampling"])
def test_the_api_page_describes_every_public_name_and_member(name):
    value = {"Problem": Problem, "Sampling": Sampling}.get(name) or getattr(megarl, name)
    text = section(ROOT / "docs/api.md", f"### {name}")
    members = {*vars(value), *getattr(value, "__dataclass_fields__", ())}
    if name == "AlgorithmConfig" or name.endswith("Error"):
        members = set()  # docs/configuration.md has the former's keys, and an error takes only a message.
    elif name == "Dialogue":
        members -= set(vars(megarl.Environment))
    named = set(re.findall(r"`(?:async )?(\w+)", text))
    assert text.strip() and {member for member in members if not member.startswith("_")} - named == set()
