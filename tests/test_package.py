"""megarl installed outside its checkout."""

import subprocess
import sys
import tomllib

import pytest

from tests.support.commands import ROOT, megarl


def test_recipes_are_listed_named_and_extended(tmp_path):
    listed = dict(line.split(maxsplit=1) for line in megarl("recipes").splitlines())
    assert set(listed) == {path.stem for path in ROOT.glob("conf/*.yaml")} and "extends" not in str(listed)
    (tmp_path / "mine.yaml").write_text("extends: quickstart\nrun: {steps: 5}")
    assert "sums_train.jsonl" in megarl("train", tmp_path / "mine.yaml", "--dry-run")
    assert "Did you mean quickstart?" in megarl("train", "quikstart", status=2)


def test_the_image_copies_the_version_before_its_first_install():
    before_install, _, _ = (ROOT / "Dockerfile").read_text().partition("&& tools/install.sh")
    version_file = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["version"]["path"]
    assert f"COPY {version_file} {version_file.rpartition('/')[0]}/\n" in before_install


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_runs_from_an_installed_package(source, tiny, tmp_path):
    """The dependencies are this environment's. The package comes first on the path."""
    uv = subprocess.check_output([ROOT / "tools/install.sh", "--tools"], text=True).splitlines()[0]
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([uv, "build", "--system-certs", "--quiet", "--out-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    install = ["pip", "install", "--system-certs", "--quiet", "--no-deps", "--python", sys.executable, "--target"]
    subprocess.run([uv, *install, tmp_path / "site", package], check=True)
    elsewhere = ("-c", f"import os; os.chdir({str(tmp_path)!r}); from megarl.cli.main import main; main()")
    settings = [f"model.path={tiny()}", "run.steps=1", "eval.max_problems=2"]
    megarl(
        "train", "quickstart", *settings, program=("-P", *elsewhere), environment={"PYTHONPATH": str(tmp_path / "site")}
    )
    shipped = tmp_path / "site/megarl/shipped"
    for name in ("../py.typed", "examples/slurm/ray.sbatch", "examples/slurm/common.sh", "examples/tool_plugin.py"):
        assert (shipped / name).is_file(), name
    assert f"{tmp_path}/site/megarl/shipped/examples" in (tmp_path / "runs/quickstart/report.html").read_text()
