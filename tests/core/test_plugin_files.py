"""Loading users' Python files."""

import pickle
import py_compile

import pytest

from megarl.core.errors import UserError
from megarl.core.plugins import load_plugin

NOTES = """
notes = []

def write(text):
    notes.append(text)

def read():
    return notes
"""

pytestmark = pytest.mark.usefixtures("own_imports")


def load(location, name):
    return load_plugin("agent.tools", f"{location}:{name}")


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    return path


@pytest.mark.parametrize("name", ["notebook.py", "note.book.py", "json.py"])
def test_plugins_of_one_file_share_its_state_however_its_path_is_written(name, tmp_path, monkeypatch):
    path = write(tmp_path / "code" / name, NOTES)
    (tmp_path / "link.py").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    load(path, "write")("x")
    assert [load(other, "read")() for other in (path, f"./code/../code/{name}", "link.py")] == [["x"]] * 3


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_sibling_that_imports_the_file_shares_its_state(is_imported_first, tmp_path):
    notes = write(tmp_path / "my_notes.py", NOTES)
    sibling = write(tmp_path / "my_sibling.py", "from my_notes import write")
    references = [(notes, "read"), (sibling, "write")]
    loaded = {name: load(path, name) for path, name in (references[::-1] if is_imported_first else references)}
    loaded["write"]("x")
    assert loaded["read"]() == ["x"]


def test_a_file_and_its_dotted_name_are_one_module(tmp_path, monkeypatch):
    write(tmp_path / "my_package/my_notes.py", NOTES)
    monkeypatch.chdir(tmp_path)
    load("my_package/my_notes.py", "write")("x")
    assert load("my_package.my_notes", "read")() == ["x"]


def test_files_of_one_name_in_two_folders_stay_apart(tmp_path):
    first, second = (write(tmp_path / folder / "my_notes.py", NOTES) for folder in ("a", "b"))
    load(first, "write")("a"), load(second, "write")("b")
    readers = [load(first, "read"), load(second, "read")]
    assert [read() for read in pickle.loads(pickle.dumps(readers))] == [["a"], ["b"]]


def test_a_file_may_have_the_name_of_a_library_that_it_imports(tmp_path):
    write(tmp_path / "my_sibling.py", "RED = 1, 0, 0")
    source = "from colorsys import rgb_to_hsv\nfrom my_sibling import RED\ndef red(): return rgb_to_hsv(*RED)"
    assert load(write(tmp_path / "colorsys.py", source), "red")() == (0, 1, 1)


def test_the_first_file_of_a_package_may_import_from_it(tmp_path):
    write(tmp_path / "reward_score/gsm8k.py", "SCORE = 1")
    source = "def score():\n    from . import gsm8k\n    return gsm8k.SCORE"
    assert load(write(tmp_path / "reward_score/__init__.py", source), "score")() == 1


def test_a_compiled_file_loads(tmp_path):
    compiled = py_compile.compile(write(tmp_path / "my_notes.py", NOTES), tmp_path / "compiled/my_notes.pyc")
    assert load(compiled, "read")() == []


def test_a_file_that_failed_to_load_is_tried_again(tmp_path):
    path = write(tmp_path / "my_notes.py", "raise SystemExit('usage')")
    with pytest.raises(UserError, match="fails to load: SystemExit: usage"):
        load(path, "read")
    assert load(write(path, NOTES), "read")() == []
