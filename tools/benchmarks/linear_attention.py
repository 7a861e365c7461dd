"""Times an update of a small Qwen3.5 on 8-turn episodes, with and without prefix sharing."""

from collections.abc import Iterator

from tools.benchmarks.trainer import LINEAR_EPISODES, compare_variants


def measure_all(steps: int) -> Iterator[str]:
    """Yield each variant's update time on the CPU."""
    return compare_variants(LINEAR_EPISODES, steps)
