"""Every entry of the metric reference can be read alone."""

import re

import pytest

from megarl.config.values import SETTINGS
from megarl.tracking.charts import SECTIONS
from megarl.tracking.metric_reference import METRIC_SECTIONS, METRICS

# Words that lean on a neighbouring entry.
BACK_REFERENCE = re.compile(
    r"\b(likewise|ditto|the former|the latter|(see|metrics?|as) (above|below)|of which)\b", re.I
)
SUBJECT_AND_VERB = re.compile(r"(This|It) (is|ranges|can|follows) .+|[A-Z].* logs? it .+")


def faults_of(sentences):
    """Return what keeps one field of an entry from being whole sentences that stand alone."""
    checks = {
        "opens without a subject and a verb": SUBJECT_AND_VERB.match(sentences),
        "does not end with a full stop": sentences.endswith("."),
        "has a sentence that starts in lower case": not re.search(r"\. [a-z]", sentences),
        "refers to another entry's place": not BACK_REFERENCE.search(sentences),
    }
    return [fault for fault, passes in checks.items() if not passes]


def test_every_entry_gives_its_meaning_unit_and_time_in_whole_sentences():
    faults = {
        (name, field): faults_of(text)
        for section in METRIC_SECTIONS.values()
        for name, metric in section.items()
        for field, text in metric._asdict().items()
    }
    assert len(faults) == 3 * len(METRICS)
    assert {place: found for place, found in faults.items() if found} == {}


@pytest.mark.parametrize(
    "text", ["training,", "and at most.", "Their deviation.", "As the policy's.", "This is its width, likewise."]
)
def test_a_fragment_would_be_noticed(text):
    assert faults_of(text)


def test_the_settings_and_metrics_that_entries_name_exist():
    quoted = {word for text in METRICS.values() for word in re.findall(r"`([a-z]+[./]\w[\w/]*)", text)}
    assert "rollout.max_staleness" in quoted and quoted - SETTINGS.keys() - METRICS.keys() == set()


def test_every_metric_that_a_chart_of_the_report_names_is_documented():
    names = {name for section in SECTIONS for chart in section.charts for name in chart.metrics}
    assert "reward/mean" in names and names - METRICS.keys() == set()
