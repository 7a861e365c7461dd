"""Finding the last box in a text."""

import random

from megarl.data.boxed import last_boxed


def test_the_last_box_is_found_around_any_balanced_contents():
    rng = random.Random(0)

    def balanced(depth):
        parts = ["1", " ", "\\{", "\\}", "\\\\", "\\frac", "\n"]
        return "".join(
            f"{{{balanced(depth - 1)}}}" if depth and rng.random() < 0.3 else rng.choice(parts) for _ in range(4)
        )

    for _ in range(1000):
        inside, before = balanced(3), "".join(rng.choices(["\\boxed{", "}", "{", "x"], k=5))
        assert last_boxed(f"{before}\\boxed{{{inside}}} }}{{") == inside
        assert last_boxed(f"{before}\\boxed{{{inside}") is None
