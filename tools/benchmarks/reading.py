"""Times `megarl data check` on files of 100,000 and 1,000,000 rows."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.benchmarks.measure import anonymous_bytes, measure


def measure_all(repeats: int) -> Iterator[str]:
    """Yield the time and peak memory for each format and size. Each is measured once, whatever `repeats` is."""
    question = "A shop sells {0} pens on Monday and twice as many on Tuesday. How many does it sell on both days?"
    formats = {
        "jsonl": ("", json.dumps({"prompt": question, "answer": "{0}"})),
        "csv": ("prompt,answer", f"{question},{{0}}"),
    }
    for suffix, (header, line) in formats.items():
        for rows in (100_000, 1_000_000):
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, f"data.{suffix}")
                path.write_text("\n".join([header, *(line.replace("{0}", str(n)) for n in range(rows))]))
                command = [sys.executable, "-m", "megarl", "data", "check", path]
                run = measure(command, Path(scratch, "log"), anonymous_bytes, interval=0.05)
            yield f"{rows:,} rows of {suffix}: {run.seconds:.1f} s, {run.peak_bytes / 1e6:.0f} MB"
