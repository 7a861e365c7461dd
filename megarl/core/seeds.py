"""Seeds derived from the run's seed and a position, so that a resumed run needs no saved generator state."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that depends on every part, and is the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def seeded_order(count: int, *parts: int | str) -> NDArray[np.intp]:
    """Return a random permutation of `range(count)` that `parts` determine."""
    # Unlike a Generator's shuffle, a bit generator's output is the same in every NumPy release.
    return np.argsort(np.random.PCG64(derive_seed(*parts)).random_raw(count), kind="stable")
