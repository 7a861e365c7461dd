"""The lines of an evaluation's responses.jsonl."""

from megarl.core.records import Episode, Group, Problem, Score
from megarl.evaluation.run import responses_line


def test_only_a_follow_up_group_of_the_kind_critique_is_written_as_one():
    def group(*texts, **fields):
        return Group([Episode([], Score(1.0), text) for text in texts], Problem("2 + 2", "4", ""), **fields)

    groups = [
        group("4", "four"),
        group("It is right.", kind="critique", about=0),
        group("A rewrite of the first.", kind="revision", about=0),
        group("A rewrite of the second.", kind="revision", about=1),
    ]
    assert [response["critique"] for response in responses_line(groups)["responses"]] == ["It is right.", None]
