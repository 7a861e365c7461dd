"""A reward that is the weighted sum of several others, as `reward.terms` describes it."""

import asyncio
import math

from megarl.config.schema import RewardConfig
from megarl.core.records import Problem, RewardContext, Score
from megarl.rewards.built_in import FLAGS
from megarl.rewards.scorer import make_scorer

TERM_PREFIX = "term/"  # In `Score.extras`, before a term's name. The value is the term's reward without its weight.


class WeightedTerms:
    """A Scorer that has a scorer for each term, and asks them all at once."""

    def __init__(self, config: RewardConfig, servers: int) -> None:
        self._terms, self._deciding = config.parts, [term.name for term in config.deciding_parts]
        self._scorers = [make_scorer(term.config, servers, f"{term.key}.path") for term in self._terms]

    async def check(self) -> None:
        # Waiting for all of them makes the error the first term's, whichever fails soonest.
        for error in await asyncio.gather(*(scorer.check() for scorer in self._scorers), return_exceptions=True):
            if error:
                raise error

    async def score(self, problem: Problem, response: str, context: RewardContext | None = None) -> Score:
        results = await asyncio.gather(*(scorer.score(problem, response, context) for scorer in self._scorers))
        scores = {term.name: score for term, score in zip(self._terms, results, strict=True)}
        extras = _extras(scores)
        # A term of weight 0 is only logged, so its trouble must not change what is trained on.
        needed = [(term, scores[term.name]) for term in self._terms if term.weight or term.name in self._deciding]
        weighted = []
        for term, score in needed:
            if score.reward is None:
                return Score(None, status="error", error=f"{term.key}: {score.error}", extras=extras)
            weighted.append(term.weight * score.reward)
        is_correct = all(scores[name].correct for name in self._deciding)
        timed_out = any(score.status == "timeout" for _, score in needed)
        return Score(math.fsum(weighted), is_correct, "timeout" if timed_out else "ok", extras=extras)

    def is_busy(self) -> bool:
        return any(scorer.is_busy() for scorer in self._scorers)

    async def close(self) -> None:
        await asyncio.gather(*(scorer.close() for scorer in self._scorers))


def _extras(scores: dict[str, Score]) -> dict[str, float]:
    """Return each term's reward and its own extras. Flags keep their names, by which metrics and checks know them."""
    extras: dict[str, float] = {}
    for name, score in scores.items():
        extras |= {key if key in FLAGS else f"{name}.{key}": value for key, value in score.extras.items()}
        if score.reward is not None:
            extras[TERM_PREFIX + name] = score.reward
    return extras
