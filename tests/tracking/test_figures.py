"""What the report's charts show."""

import re

import numpy as np
import pytest

from megarl.tracking.figures import draw_sections
from megarl.tracking.metric_reference import METRICS
from megarl.tracking.plots import SIZE, format_number
from megarl.tracking.report import write_report
from megarl.tracking.run_folder import RunFolder
from tests.support.tiny import write_jsonl

MEASURES = ("reward", "prompts", "accuracy", "length", "eval/accuracy", "eval/reward", "unheard_of")


def figures(*runs):
    sections = draw_sections([(f"run {number}", lines) for number, lines in enumerate(runs)])
    return [figure for section in sections.values() for figure in section]


def drawn_values(figure, path):
    """Read the heights of a path's points off the figure's axis."""
    _, y = figure.axes
    down = np.array(path.removeprefix("m").split(), int)[1::2].cumsum()
    return y.low + (1 - down / SIZE) * (y.high - y.low)


@pytest.mark.parametrize("runs", [1, 3])
def test_every_metric_is_on_exactly_one_chart(runs):
    names = [name for name in METRICS if not name.startswith("time/")] + ["time/generating", "time/mine"]
    names += [f"task/{n}/{measure}" for n in range(23) for measure in MEASURES]
    names += ["reward/term/a/b", "curriculum/x", "agent/x", "no_prefix", "task/", "task/x", "", "a[b]*", "line\nbreak"]
    drawn = figures(*[[{"step": 1} | dict.fromkeys(names, 0.5)]] * runs)
    assert sorted(name for figure in drawn for name in figure.metrics) == sorted(names)
    for figure in drawn:
        assert len({(key.colour, key.dashes) for key, _ in figure.curves}) == runs * len(figure.metrics)


def test_tasks_share_a_chart_for_each_measure_and_keep_their_colours():
    line = {f"task/{task}/{measure}": 1 for task in ("sums", "eval", "code") for measure in MEASURES}
    del line["task/sums/eval/reward"]
    drawn = {figure.subtitle: figure for figure in figures([{"step": 1} | line])}
    assert drawn.keys() == {f"task/NAME/{measure}" for measure in MEASURES}
    assert [key.label for key in drawn["task/NAME/reward"].legend] == ["sums", "eval", "code"]
    assert drawn["task/NAME/eval/reward"].legend == drawn["task/NAME/reward"].legend[1:]


def test_the_stack_adds_up_to_the_step_and_counts_no_second_twice():
    times = {"step": 10, "rollout": 2, "handover": 1, "update": 4, "packing": 1, "push": 2, "generating": 9}
    lines = [{"step": 0, "eval/accuracy": 0}, {"step": 1} | {f"time/{name}": s for name, s in times.items()}]
    (stack,) = [figure for figure in figures(lines) if figure.areas]
    tops = {key.label: drawn_values(stack, path).max() for key, path in stack.areas}
    expected = {"rollout": 2, "handover": 3, "packing": 4, "rest of update": 7, "push": 9, "other": 10}
    assert tops == pytest.approx(expected)
    assert [key.values[0][0] for key in stack.legend] == ["20%", "10%", "10%", "30%", "20%", "10%"]
    assert "time/generating" in [name for figure in figures(lines) if figure.curves for name in figure.metrics]


def test_averaging_a_long_curve_keeps_a_spike_in_its_band():
    (figure,) = figures([{"step": n, "train/grad_norm": 100 if n == 777 else 10} for n in range(3000)])
    ((_, curve),) = figure.curves
    line = drawn_values(figure, curve.line)
    assert (len(line), line[-1], drawn_values(figure, curve.band).max()) == pytest.approx((150, 10, 100))


def test_a_flag_that_is_logged_only_above_zero_is_drawn_as_zero_elsewhere():
    lines = [{"step": n, "time/step": 1} for n in range(1, 4)]
    lines[1] |= {"reward/extra/no_answer": 0.5, "reward/extra/mine": 0.5}
    drawn = {f.title: drawn_values(f, f.curves[0][1].line).tolist() for f in figures(lines) if f.curves}
    assert (drawn["reward/extra/no_answer"], drawn["reward/extra/mine"]) == ([0, 0.5, 0], [0.5])


@pytest.mark.parametrize("name", ["mine", "rollout/logprob_gap"])
@pytest.mark.parametrize("values", [[0], [0, 0], [-3, -3], [0, 1e-7], [1e-200, 3e-200], [5e-324], [-1e300, 1e300], [1]])
def test_a_curve_lies_within_its_axes_at_any_scale(name, values):
    (figure,) = figures([{"step": step, name: value} for step, value in enumerate(values)])
    points = np.array(figure.curves[0][1].line.removeprefix("m").split(), int).reshape(-1, 2).cumsum(axis=0)
    assert len(points) == len(values) and points.min() >= 0 and points.max() <= SIZE
    assert len(set(points[:, 1])) == len(set(values))
    labels = [text for _, text in figure.axes[1].labels()]
    assert len(set(labels)) == len(labels) > 1


def test_numbers_are_short():
    shown = {-0.0: "0", 0.25: "0.25", 1234.4: "1234", 9999.9: "10k", 2.5e6: "2.5M", 2e-5: "2e-5", -1.5e15: "-1.5e15"}
    assert {value: format_number(value) for value in shown} == shown


def test_the_page_stays_small_with_many_metrics_and_steps(tmp_path):
    noise = np.random.default_rng(0).random((1000, 200)).tolist()
    lines = [{"step": step} | {f"mine/{n}": value for n, value in enumerate(row)} for step, row in enumerate(noise)]
    write_jsonl(tmp_path / "metrics.jsonl", lines)
    page = write_report([RunFolder(tmp_path)]).read_text()
    assert len(re.findall('class="curve"', page)) == 200 and len(page) < 1_000_000
