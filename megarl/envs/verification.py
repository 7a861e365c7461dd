"""How any environment reports self-verification, which is the policy's verdict on one of its own responses.

The environment adds a follow-up group of the kind `VERIFICATION_KIND`, whose `about` is the number of the response. The
group's first episode is the verdict, and it approves the response by boxing `APPROVING_ANSWER`.
"""

from collections.abc import Sequence

from megarl.core.records import Episode, Group

VERIFICATION_KIND = "critique"  # Metric names and saved rollouts contain it.
APPROVING_ANSWER = "1"


def verdicts_by_response(groups: Sequence[Group]) -> dict[int | None, Episode]:
    """Return the verdicts among one problem's groups, by the number of the response that each is about."""
    return {group.about: group.episodes[0] for group in groups if group.kind == VERIFICATION_KIND}
