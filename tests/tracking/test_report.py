"""A run's HTML report."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from megarl.config.schema import Config
from megarl.config.show import to_yaml
from megarl.core.records import Episode, Group, Problem, Score
from megarl.core.system.stop import StopRequest
from megarl.launch.preflight import prepare_job
from megarl.launch.session import run_session
from megarl.tracking.config_differences import config_differences, flat_config
from megarl.tracking.report import write_report
from megarl.tracking.run_folder import RunFolder
from megarl.tracking.samples import write_samples
from tests.support.commands import ROOT, megarl
from tests.support.equality import replay_config
from tests.support.tiny import read_jsonl, write_jsonl
from tests.tracking.histories import steps

HOSTILE = '</script><script>document.title = "owned"</script><img src="https://outside.test/x" onerror="alert(1)">'


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    tasks = {"task/sums/reward": 0.25, "task/code/reward": 0.75, f"plug-in/{HOSTILE}": 3, f"reward/term/{HOSTILE}": 1}
    for name, changes, config in (
        ("first", {"train/entropy": 0.01, "eval/source/<b>$/accuracy": 1}, {"weight": 1, "data": {"system": None}}),
        ("second", {"reward/mean": None}, {"weight": 2, "data": {HOSTILE: HOSTILE}}),
    ):
        metrics = write_jsonl(folder / name / "metrics.jsonl", steps(changes | tasks))
        metrics.write_text(metrics.read_text() + '{"step": 9, "rew')  # The run is writing this line.
        (folder / name / "config.yaml").write_text(yaml.safe_dump({"run": {"seed": 0}, "tasks": {"sums": config}}))
        turns = [{"role": "tool", "content": HOSTILE}, {"role": "assistant", "content": f"found in {name}"}]
        scored = [Episode([], Score(reward), f"scored {reward}") for reward in (0.5, 0.0, 1.0, 0.5)]
        failed = Episode([], Score(None, error="the judge is down"), transcript=turns)
        groups = [Group(scored, Problem(HOSTILE, "7", HOSTILE)), Group([failed], Problem("q", "8", "sums"))]
        for step in (1, 8):
            write_samples(folder / name / f"samples/step-00000{step}.jsonl", groups)
    assert megarl("report", folder / "first", folder / "second").strip().endswith("first/report.html")
    return folder / "first/report.html"


def test_a_report_of_two_live_runs(report, tmp_path):
    page = report.read_text()
    expected = ("Steps 7 to 8", "Entropy fell from 0.60 to 0.01", "Width by bin", "Critique accuracy", "Reward by task")
    assert [words for words in expected if words not in page] == []
    assert page.count("<script") == 1 and "<img" not in page and "<b>$" not in page
    assert "has no metrics.jsonl" in megarl("report", tmp_path, status=2)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def opened(browser, report, width=1400):
    """Yield the page, and then check that it asked for nothing and raised nothing."""
    page = browser.new_page(viewport={"width": width, "height": 900})
    requests, problems = [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.goto(report.as_uri())
    yield page
    page.close()
    assert (requests, problems) == ([report.as_uri()], [])


def test_in_a_browser_users_text_stays_text_and_charts_and_samples_can_be_searched(browser, report):
    with opened(browser, report) as page:
        assert page.locator("#samples pre").first.text_content() == HOSTILE and page.title() == "first, second · megarl"
        assert [row.locator("th, td").all_text_contents() for row in page.locator("#differences tr").all()] == [
            ["Key", "first", "second"],
            ["tasks.sums.weight", "1", "2"],
            [f"tasks.sums.data.{HOSTILE}", "not set", json.dumps(HOSTILE)],
        ]
        page.fill("#metric", "PLUG-IN/")
        assert page.locator("figcaption:visible").all_text_contents() == [f"plug-in/{HOSTILE}"]
        page.fill("#metric", "task/")
        assert page.locator("figure:visible li").all_text_contents() == ["sums 0.25 0.25", "code 0.75 0.75"]
        page.locator("figure:visible li").first.hover()
        assert [curve.get_attribute("data-key") for curve in page.locator(".faded").all()] == ["code", "code"]
        page.select_option("#run", "second")
        page.fill("#text", "FOUND in second")
        assert page.locator("article .about").all_text_contents() == [
            f"step {step} · sums · rewards failed · gold answer 8" for step in (1, 8)
        ]
        assert page.locator(".outcome").all_text_contents() == ["Failed: the judge is down"] * 2


@pytest.mark.parametrize("width", [1400, 360])
def test_the_best_and_worst_episodes_are_side_by_side_if_they_fit(width, browser, report):
    with opened(browser, report, width) as page:
        assert page.locator("article").count() == 2
        assert page.locator(".best pre, .worst pre").all_text_contents() == ["scored 1.0", "scored 0.0"]
        best, worst = (page.locator(rank).bounding_box() for rank in (".best", ".worst"))
        assert (best["y"] == worst["y"], best["x"] == worst["x"]) == (width > 360, width == 360)
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_every_episode_that_the_first_release_stored_is_shown(browser, tmp_path):
    stored = ROOT / "tests/release/v1/runs/critic"
    episodes = read_jsonl(stored / "samples/step-000003.jsonl")
    with opened(browser, write_report([RunFolder(stored)], tmp_path / "report.html")) as page:
        shown = page.locator("pre.assistant").all_text_contents()
    assert len(shown) > 2 and sorted(shown) == sorted(episode["messages"][-1]["content"] for episode in episodes)


def test_a_key_that_an_older_run_lacks_differs_only_if_it_is_used():
    older = flat_config((ROOT / "tests/release/v1/runs/critic/config.yaml").read_text())
    (config := Config()).curriculum.patience = 3
    differences = config_differences([older, flat_config(to_yaml(config))])
    assert {key: values for key, values in differences.items() if key not in older} == {
        "curriculum.patience": [None, "3"]
    }


@pytest.fixture
def run(tmp_path):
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
        (
            "metrics.jsonl",
            append(b'{"step": 3, "time/step": 1e308, "time/push": 1e308}\n'),
            "drawn",
        ),
        ("config.yaml", append(b"a: [\n"), "config.yaml is not a YAML mapping"),
        ("config.yaml", append(b"a: &a {b: *a}\n"), "config.yaml is not a YAML mapping"),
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
    assert "lone surrogate" in page and "half \ufffd a pair" in page and "caf\ufffd" in page


@pytest.mark.parametrize("cause", ["a folder in its place", "a bug"])
def test_a_report_that_cannot_be_written_does_not_fail_the_run(cause, tiny, tmp_path, monkeypatch, capfd):
    job = prepare_job(replay_config(tmp_path, tiny(), {"run.report": True}))
    if cause == "a bug":
        monkeypatch.setattr("megarl.tracking.report._describe", lambda *_: 1 / 0)
    with run_session(job, StopRequest(), "launcher"):
        job.folder.metrics.append(1, {})
        (job.folder.path / "report.html").mkdir()
    assert "warning: no report was written" in capfd.readouterr().out
