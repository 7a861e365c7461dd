"""Times one worker's part of saving a rollout of 10,000 rows of 32k tokens on 256 workers, and reading it back."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from megarl.core.records import Episode, Group, Problem, Row, Score
from megarl.rollout.saved.formats import format_of
from megarl.rollout.saved.records import RowParser, group_records

GROUPS, SAMPLES, PROMPT_TOKENS, ROW_TOKENS, VOCABULARY = 5, 8, 1024, 32_768, 150_000
JOINED_PARTS = 25  # A tenth of a step.


def measure_all(repeats: int) -> Iterator[str]:
    """Yield each format's time and size. Token ids and log-probs are random, so they compress less than real ones."""
    rng, output_tokens = np.random.default_rng(0), ROW_TOKENS - PROMPT_TOKENS

    def episode(prompt: Any) -> Episode:
        ids = rng.integers(VOCABULARY, size=output_tokens, dtype=np.int32)
        return Episode([Row(prompt, ids, -rng.exponential(size=output_tokens).astype(np.float32))], Score(1.0))

    prompts = rng.integers(VOCABULARY, size=(GROUPS, PROMPT_TOKENS), dtype=np.int32)
    groups = [Group([episode(prompt) for _ in range(SAMPLES)], Problem("", "", "")) for prompt in prompts]
    parse = RowParser(cast(Any, SimpleNamespace(vocabulary=VOCABULARY, context=ROW_TOKENS)), correct_at=1)
    with tempfile.TemporaryDirectory() as scratch:
        for path in (Path(scratch, "part.jsonl"), Path(scratch, "part.parquet")):
            file_format, writing, reading = format_of(path), [], []
            for _ in range(repeats):
                started = time.perf_counter()
                sizes = file_format.write_part(
                    path, ((n * SAMPLES, [*group_records(g, n, 0, 0)]) for n, g in enumerate(groups))
                )
                written = time.perf_counter()
                rows = sum(1 for _ in file_format.scan(path, parse, share=0, shares=1))
                writing.append(written - started)
                reading.append(time.perf_counter() - written)
            yield (
                f"{rows} rows as {path.suffix[1:]}: {path.stat().st_size / 1e6:.1f} MB, written in "
                f"{np.mean(writing):.2f} s and read in {np.mean(reading):.2f} s"
            )
            if path.suffix == ".jsonl":  # Parquet's parts are joined by a rename.
                (folder := Path(scratch, "parts")).mkdir()
                copies = [folder / f"{number}.jsonl" for number in range(JOINED_PARTS)]
                for copy in copies:
                    copy.hardlink_to(path)
                started = time.perf_counter()
                file_format.join_parts(
                    folder, [(c, size) for c in copies for size in sizes], Path(scratch, "all.jsonl")
                )
                yield f"joining {JOINED_PARTS} such parts: {time.perf_counter() - started:.2f} s"
