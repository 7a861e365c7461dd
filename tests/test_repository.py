"""The pages that are made from the source, and the links between pages."""

import re

from tests.support.commands import ROOT
from tools.write_reference import pages


def test_generated_pages_are_current():
    assert [path.name for path, text in pages().items() if path.read_text() != text] == [], "run `make docs`"


def test_links_in_the_docs_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
