import json
import shutil
from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).parent.glob("v[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """A release's fixtures. Tests must not change them."""
    return request.param


@pytest.fixture
def workspace(release, tmp_path):
    """A copy of the fixtures, to run commands in."""
    return shutil.copytree(release, tmp_path / "workspace")


@pytest.fixture
def surface(release):
    return json.loads((release / "surface.json").read_text())
