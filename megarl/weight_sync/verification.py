"""Checks at start-up that a weight push reaches every tensor of every engine."""

from collections.abc import Callable

from megarl.core.errors import RunError
from megarl.engines.pool import EnginePool
from megarl.trainer.collectives import wait_for_rank_zero


def verify_push(engines: EnginePool, push: Callable[[], None]) -> None:
    """Overwrite the engines' weights with noise, and raise RunError unless `push` restores every byte.

    The engines must hold the policy's weights beforehand. Every rank calls this. The check is needed because SGLang
    reports success even for a tensor whose name it does not know.
    """
    before: list[dict[str, str]] = []  # Only rank 0 holds them, since a large job has half a million.
    wait_for_rank_zero(lambda: before.extend(engines.checksums()))
    wait_for_rank_zero(engines.scramble)
    push()
    wait_for_rank_zero(lambda: check_restored(before, engines.checksums()))


def check_restored(before: list[dict[str, str]], after: list[dict[str, str]]) -> None:
    """Raise RunError unless every engine has checksums, and has the same ones before and after."""
    wrong = sorted({name for old, new in zip(before, after, strict=True) for name in old if old[name] != new[name]})
    if wrong or not all(before):
        raise RunError(
            f"The weight push did not restore {len(wrong)} of the servers' tensors: {', '.join(wrong[:5])}. "
            "Sampling would use wrong weights. Is this the pinned SGLang version?"
        )
