"""The check on the first weight push."""

from collections.abc import Callable

from megarl.core.errors import RunError


def verify_push(each_server: Callable[[str], list[dict[str, str]]], push: Callable[[], None]) -> None:
    """SGLang reports success for a name that it does not know, so its word is not taken.

    The servers, which hold the right weights, are overwritten with noise, and a push must bring back every byte.
    """
    before = each_server("checksums")
    each_server("scramble")
    push()
    after = each_server("checksums")
    wrong = sorted({name for old, new in zip(before, after, strict=True) for name in old if old[name] != new[name]})
    if wrong or not all(before):
        raise RunError(
            f"The weight push did not restore {len(wrong)} of the servers' tensors: {', '.join(wrong[:5])}. "
            "Sampling would use wrong weights. Is this the pinned SGLang version?"
        )
