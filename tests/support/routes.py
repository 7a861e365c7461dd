"""Saved rollouts with routes that no router would choose."""

import numpy as np

from tests.support import oracle
from tests.support.equality import STEPS


def with_random_routes(folder, steps=STEPS):
    """Give equal prefixes equal routes, except that every third row goes its own way after three tokens."""
    routers = oracle.routers(oracle.load_hf(folder))

    def route(seed):
        rng = np.random.default_rng(seed)
        return [rng.permutation(len(router.weight))[: router.top_k].tolist() for router in routers]

    def routes(number, row):
        ids = (row["prompt_ids"] + row["output_ids"])[:-1]
        return [route([number * (number % 3 == 0 and end > 3), *ids[:end]]) for end in range(1, len(ids) + 1)]

    return [[row | {"format_version": 3, "routes": routes(n, row)} for n, row in enumerate(rows)] for rows in steps]
