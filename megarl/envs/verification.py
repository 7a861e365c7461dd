"""How any environment reports self-verification, which is the policy's verdict on one of its own responses.

The environment adds a follow-up group of the kind `VERIFICATION_KIND`, whose `about` is the number of the response. The
group's first episode is the verdict, and it approves the response by boxing `APPROVING_ANSWER`.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean

from megarl.core.records import Episode, Group

VERIFICATION_KIND = "critique"  # Metric names and saved rollouts contain it.
APPROVING_ANSWER = "1"


def verdicts_by_response(groups: Sequence[Group]) -> dict[int | None, Episode]:
    """Return the verdicts among one problem's groups, by the number of the response that each is about."""
    return {group.about: group.episodes[0] for group in groups if group.kind == VERIFICATION_KIND}


def accuracy_by_rating(verdicts: Iterable[tuple[str, bool]]) -> dict[str, float]:
    """Return how often each rating was given where it was due, from each verdict's due rating and correctness."""
    by_rating: dict[str, list[bool]] = {}
    for due, is_correct in verdicts:
        by_rating.setdefault(due, []).append(is_correct)
    return {due: fmean(members) for due, members in by_rating.items()}
