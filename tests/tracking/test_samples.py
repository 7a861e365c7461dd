"""Which episodes are stored in samples/, and which of them the report reads."""

from collections import Counter

from megarl.core.records import Episode, Group, Problem, Score
from megarl.rollout.metrics import Outcome
from megarl.rollout.sample_choice import choose_samples
from megarl.rollout.summaries import GroupSummary
from megarl.tracking.samples import read_samples, write_samples


def summary(name, rewards, source="sums", kind="", task=""):
    outcomes = [Outcome(Score(reward), [1], 0, source, kind, task=task) for reward in rewards]
    return GroupSummary(name, outcomes, {}, Counter())


def chosen(sampled, step=1):
    return [each.stored for each in choose_samples(sampled, step)]


def test_groups_whose_rewards_differ_are_preferred():
    sampled = [summary(n, [0, 1] if n % 5 == 4 else [1, None, 1]) for n in range(20)]
    assert chosen(sampled) == [4, 9, 14, 19]
    assert chosen([summary("empty", []), summary("equal", [0, 0])]) == ["equal"] and chosen([]) == []


def test_every_kind_and_source_is_covered_even_if_its_rewards_are_equal():
    sampled = [summary(n, [0, 1]) for n in range(9)] + [summary("code", [0, 0], source="code")]
    sampled += [summary("equal", [1, 1], kind="critique"), summary("differs", [0, 1], kind="critique")]
    assert len(chosen(sampled)) == 5 and chosen(sampled)[3:] == ["code", "differs"]


def test_tasks_whose_sources_have_the_same_name_are_all_covered():
    sampled = [summary(n, [0, 1], task="easy") for n in range(9)] + [summary("hard", [0, 0], task="hard")]
    assert "hard" in chosen(sampled)


def test_very_many_sources_take_turns():
    sampled = [summary(n, [0, 1], source=str(n)) for n in range(30)] + [summary("critique", [0], kind="critique")]
    by_step = [chosen(sampled, step) for step in range(1, 21)]
    assert all(len(step) == 16 and "critique" in step for step in by_step)
    assert len(set().union(*by_step)) == 31 and chosen(sampled, 1) == by_step[0]


def stored(tmp_path, episodes):
    write_samples(tmp_path / "step-000001.jsonl", [Group(episodes, Problem("q", None, "sums"))])
    (group,), damaged = read_samples(tmp_path)
    assert damaged == []
    return group


def test_a_group_keeps_its_best_its_worst_a_failed_episode_and_all_rewards(tmp_path):
    rewards = [0.0, None, 0.5, 0.5, -1.0, None, 2.0, 1.0]
    group = stored(tmp_path, [Episode([], Score(reward), f"episode {n}") for n, reward in enumerate(rewards)])
    assert [episode["messages"][-1]["content"] for episode in group["episodes"]] == [f"episode {n}" for n in (6, 4, 1)]
    assert (group["rewards"], group["source"], group["answer"]) == (rewards, "sums", "")


def test_messages_in_openais_format_become_text(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    transcript = [
        {"role": "user", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]},
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call, call]},
    ]
    (episode,) = stored(tmp_path, [Episode([], Score(1.0), transcript=transcript)])["episodes"]
    assert [message["content"] for message in episode["messages"]] == ["one\ntwo", 'hm\nadd({"a": 1})\nadd({"a": 1})']


def test_a_long_episode_loses_the_middles_of_its_longest_messages(tmp_path):
    transcript = [{"role": "tool", "content": f"start{'x' * 30_000}end"}, {"role": "assistant", "content": "ok"}] * 50
    (episode,) = stored(tmp_path, [Episode([], Score(1.0), transcript=transcript)])["episodes"]
    texts = [message["content"] for message in episode["messages"]]
    assert sum(map(len, texts)) < 61_000 and texts[1::2] == ["ok"] * 50
    assert all(text.startswith("start") and "[...]" in text and text.endswith("end") for text in texts[::2])


def test_the_report_reads_fewer_steps_if_they_are_large(tmp_path):
    def steps_read(folder, text):
        for step in range(1, 51):
            group = Group([Episode([], Score(1.0), text)] * 2, Problem(text, "", ""))
            write_samples(folder / f"step-{step:06d}.jsonl", [group] * 4)
        return sorted({group["step"] for group in read_samples(folder)[0]})

    small = steps_read(tmp_path / "small", "x")
    assert (len(small), small[0], small[-1]) == (40, 1, 50)
    assert steps_read(tmp_path / "large", "x" * 20_000) == [1, 11, 21, 30, 40, 50]
