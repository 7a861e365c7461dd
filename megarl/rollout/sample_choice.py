"""Chooses the few groups of a step that are written to samples/."""

from collections.abc import Sequence

from megarl.core.seeds import seeded_order
from megarl.rollout.summaries import GroupSummary

_PROMPTS = 4  # The number of primary groups, unless more are needed to cover every source.
_MAX_GROUPS = 16  # The coordinator fetches each group whole, so a step with very many sources covers only some.


def choose_samples(sampled: Sequence[GroupSummary], step: int) -> list[GroupSummary]:
    """Return a group of each kind, task and source, and more primary ones up to a few, in their order in `sampled`.

    Groups whose rewards differ are preferred, since they show what the step teaches. The choice among equals follows
    from `step` alone, so that a source that one step leaves out gets its turn in another.
    """
    shuffled = [n for n in seeded_order(len(sampled), 0, "samples", step) if sampled[n].outcomes]
    ranked = sorted(shuffled, key=lambda n: (not sampled[n].is_informative, not _rewards_differ(sampled[n])))
    primary = [n for n in ranked if not sampled[n].outcomes[0].kind]
    by_kind = {sampled[n].outcomes[0].kind: n for n in reversed(ranked)}
    by_source: dict[tuple[str, str], int] = {}
    for n in primary:
        outcome = sampled[n].outcomes[0]
        by_source.setdefault((outcome.task, outcome.source), n)  # Two tasks' files may have the same name.
    others = [n for n in primary if n not in by_source.values()][: max(_PROMPTS - len(by_source), 0)]
    chosen = list(dict.fromkeys([*by_kind.values(), *by_source.values(), *others]))
    return [sampled[n] for n in sorted(chosen[:_MAX_GROUPS])]


def _rewards_differ(summary: GroupSummary) -> bool:
    return len({outcome.score.reward for outcome in summary.outcomes} - {None}) > 1
