"""A reward plug-in. Use it with reward.path=examples/reward_file.py"""

import re
from typing import Any


def reward_func(
    data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, Any], partial_credit: float = 0.1
) -> dict[str, float]:
    """Give 1 for the right number in a box, `partial_credit` for a wrong one, and 0 without a box."""
    boxed = re.findall(r"\\boxed\{\s*(-?\d+)\s*\}", solution_str)
    if not boxed:
        return {"score": 0.0, "has_box": 0.0}
    return {"score": 1.0 if boxed[-1] == ground_truth else partial_credit, "has_box": 1.0}
