"""A run's HTML report."""

import os
import shutil
from pathlib import Path

import pytest

from megarl.core.records import Episode, Group, Problem, Score
from megarl.core.system.stop import StopRequest
from megarl.launch.preflight import prepare_job
from megarl.launch.session import run_session
from megarl.tracking.report import write_report
from megarl.tracking.run_folder import RunFolder
from megarl.tracking.samples import write_samples
from tests.support.commands import megarl
from tests.support.equality import replay_config
from tests.support.tiny import write_jsonl
from tests.tracking.histories import steps

HOSTILE = '</script><script>document.title = "owned"</script><img src="https://outside.test/x" onerror="alert(1)">'


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, changes in (
        ("first", {"train/entropy": 0.01, "eval/source/<b>$/accuracy": 1}),
        ("second", {"reward/mean": None}),
    ):
        metrics = write_jsonl(folder / name / "metrics.jsonl", steps(changes))
        metrics.write_text(metrics.read_text() + '{"step": 9, "rew')  # The run is writing this line.
        turns = [{"role": "tool", "content": HOSTILE}, {"role": "assistant", "content": f"found in {name}"}]
        episodes = [
            Episode([], Score(1.0), HOSTILE),
            Episode([], Score(None, error="the judge is down"), transcript=turns),
        ]
        for step in (1, 8):
            write_samples(
                folder / name / f"samples/step-00000{step}.jsonl", [Group(episodes, Problem(HOSTILE, "7", ""))]
            )
    assert megarl("report", folder / "first", folder / "second").strip().endswith("first/report.html")
    return folder / "first/report.html"


def test_a_report_of_two_live_runs(report, tmp_path):
    page = report.read_text()
    assert all(
        words in page for words in ("Steps 7 to 8", "Entropy fell from 0.60 to 0.01", "Clip width", "Critique accuracy")
    )
    assert page.count("<script") == 1 and "<img" not in page and "<b>$" not in page
    assert "has no metrics.jsonl" in megarl("report", tmp_path, status=2)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_in_a_browser_it_asks_for_nothing_and_shows_samples_as_text(report):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, problems = [], []
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.goto(report.as_uri())
        assert page.locator("#samples pre").first.text_content() == HOSTILE and page.title() == "first, second · megarl"
        assert page.locator("figure svg").count() >= 7 and page.locator("article").count() == 2
        page.select_option("#run", "second")
        page.fill("#text", "FOUND in second")
        assert page.locator("article .about").all_text_contents() == [
            f"step {step} · failed: the judge is down · gold answer 7" for step in (1, 8)
        ]
    assert (requests, problems) == ([report.as_uri()], [])


@pytest.fixture
def run(tmp_path):
    """Few metrics, since each chart takes a while."""
    (folder := RunFolder(tmp_path / "run")).path.mkdir()
    folder.rewind(None, "run: {}\n")
    for step in (1, 2):
        folder.metrics.append(step, {"reward/mean": step / 4})
        group = Group([Episode([], Score(1.0), f"response {step}")] * 2, Problem("q", "7", ""))
        write_samples(folder.samples / f"step-00000{step}.jsonl", [group])
    assert "Note." not in write_report([folder]).read_text()
    return folder


def append(data):
    return lambda path: path.write_bytes(path.read_bytes() + data)


def into_folder(path):
    path.unlink()
    path.mkdir()


ODD_LINES = b'\n\xff\x00\n[]\nnull\n{}\n{"step": "3"}\n{"step": 3, "reward/mean": "high"}\n' + b"[" * 10**5 + b"\n"
SAMPLES = "samples/step-000001.jsonl"


@pytest.mark.parametrize(
    ("name", "damage", "note"),
    [
        (SAMPLES, lambda path: os.truncate(path, path.stat().st_size - 9), "left out, from step-000001.jsonl"),
        (SAMPLES, append(ODD_LINES), "left out, from step-000001.jsonl"),
        (SAMPLES, lambda path: path.write_text(path.read_text().replace("1.0", '"one"')), "from step-000001.jsonl"),
        (SAMPLES, into_folder, "left out, from step-000001.jsonl"),
        ("metrics.jsonl", append(ODD_LINES), "metrics.jsonl are left out: 4, 5, 6, 7, 8 and 2 more"),
        (
            "metrics.jsonl",
            append(b'{"step": 3, "reward/mean": -1.7e308}\n{"step": 4, "reward/mean": 1.7e308}\n'),
            "drawn",
        ),
        ("metrics.jsonl", append(b'{"step": 3, "eval/accuracy": 1, "eval/source/\\ud800/accuracy": 1}\n'), "surrogate"),
        ("metrics.jsonl", lambda path: path.write_text(""), "holds no step"),
        ("metrics.jsonl", into_folder, "holds no step"),
        ("metrics.jsonl", Path.unlink, "holds no step"),
        ("config.yaml", into_folder, "config.yaml is missing"),
    ],
)
def test_a_damaged_file_gives_a_report_with_a_note(name, damage, note, run):
    damage(run.path / name)
    (run.samples / "step-\N{SUPERSCRIPT TWO}.jsonl").touch()
    page = write_report([run]).read_text()
    assert note in page and "response 2" in page


def test_lone_surrogates_in_any_text_are_shown_as_replacement_characters(run):
    text = "half \ud83d a pair"
    episodes = [Episode([], Score(1.0), text), Episode([], Score(None, error=text))]
    write_samples(run.samples / "step-000002.jsonl", [Group(episodes, Problem(text, text, text))])
    renamed = run.path.rename(run.path.with_name(os.fsdecode(b"caf\xe9")))
    assert megarl("report", renamed).endswith("report.html\n")
    page = (renamed / "report.html").read_text()
    assert "lone surrogate" in page and "half \\ufffd a pair" in page and "caf\ufffd" in page


@pytest.mark.parametrize("cause", ["a folder in its place", "a bug"])
def test_a_report_that_cannot_be_written_does_not_fail_the_run(cause, tiny, tmp_path, monkeypatch, capfd):
    job = prepare_job(replay_config(tmp_path, tiny(), {"run.report": True}))
    if cause == "a bug":
        monkeypatch.setattr("megarl.tracking.report._describe", lambda *_: 1 / 0)
    with run_session(job, StopRequest(), "launcher"):
        job.folder.metrics.append(1, {})
        (job.folder.path / "report.html").mkdir()
    assert "warning: no report was written" in capfd.readouterr().out
