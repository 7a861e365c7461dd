"""Text from files, rewards and models is shown as text, and never controls the terminal."""

import io
import unicodedata

import pytest

from megarl.cli.main import main
from megarl.core.printable import printable
from megarl.core.records import Notice
from megarl.tracking.terminal import Terminal
from tests.support.commands import megarl
from tests.support.tiny import write_jsonl

RAW, SHOWN = "a\x1b]0;title\x07\x9b7m\x08\u202eb", r"a\x1b]0;title\x07\x9b7m\x08\u202eb"
ECHOING_REWARD = """
def reward_func(data_source, solution_str, ground_truth, extra_info):
    if ground_truth == "1":
        return 1
    print("printed", solution_str)
    raise ValueError("raised " + ground_truth)
"""


def assert_shown_as_text(output):
    assert SHOWN in output and not set(output) & (set(RAW) - set(SHOWN))


def test_only_control_characters_are_spelled_out():
    everything = "".join(map(chr, range(0x10000)))
    left = {letter for letter in printable(everything) if unicodedata.category(letter) in ("Cc", "Cs")}
    ordinary = "\\boxed{\u00bd}\t\u4e8c \u05e9\u200f \U0001f469\u200d\U0001f52c\n"
    assert left == {"\t", "\n"} and printable(ordinary) == ordinary and printable("a\rb") == r"a\rb"


def test_a_runs_notices():
    Terminal(screen := io.StringIO()).show(Notice(f"{RAW} [red]:smile:", warning=True))
    assert screen.getvalue() == f"warning: {SHOWN} [red]:smile:\n"


@pytest.mark.parametrize("row", [{"prompt": RAW, "answer": "1"}, {"prompt": "?", "answer": RAW}, {RAW: 1}])
def test_data_check_and_its_errors(row, tmp_path, capfd):
    with pytest.raises(SystemExit):
        main(["data", "check", str(write_jsonl(tmp_path / "rows.jsonl", [row]))])
    assert_shown_as_text("".join(capfd.readouterr()))


def test_what_a_reward_prints_and_raises_in_grade(tmp_path):
    (tmp_path / "reward.py").write_text(ECHOING_REWARD)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"response": RAW, "answer": RAW}])
    output = megarl("grade", rows, f"reward.path={tmp_path}/reward.py", status=1)
    assert_shown_as_text(output)
    assert f"printed {SHOWN}" in output and f"raised {SHOWN}" in output


@pytest.mark.full
def test_sources_and_errors_in_eval(tiny, tmp_path):
    (tmp_path / "reward.py").write_text(ECHOING_REWARD)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "?", "answer": a, "data_source": RAW} for a in ("1", RAW)])
    (tmp_path / "conf.yaml").write_text("rollout: {max_new_tokens: 2}\ncluster: {gpus_per_node: 0}")
    settings = [f"model.path={tiny()}", f"data.eval={rows}", f"reward.path={tmp_path}/reward.py"]
    output = megarl("eval", tmp_path / "conf.yaml", *settings, f"run.dir={tmp_path}/run")
    assert_shown_as_text(output)
    assert output.count(SHOWN) >= 2
