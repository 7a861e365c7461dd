"""Builds the ACPO and RISE papers' data files for `megarl data prepare`, from downloads or local copies."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import pyarrow
import pyarrow.parquet

from megarl.config.schema import DataConfig
from megarl.core.errors import UserError, nearest
from megarl.core.files import partial_path, publish
from megarl.core.records import Messages, Problem
from megarl.data.leaks import comparable
from megarl.data.problems import read_problems
from megarl.data.prompts import BOXED_SYSTEM
from megarl.data.reading.readers import data_sources

_ORZ = "https://raw.githubusercontent.com/Open-Reasoner-Zero/Open-Reasoner-Zero/main/data"
_SUITE = "https://raw.githubusercontent.com/sail-sg/understand-r1-zero/main/datasets/evaluation_suite"
_ARROW = "data-00000-of-00001.arrow"
_AIME2025 = "hf://opencompass/AIME2025?split=test&config=AIME2025"
_MATH, _DEEPMATH = "xiaoyuanliu/math-gen-critique", "xiaoyuanliu/DeepMath-10K"


def _acpo_prompt(question: str) -> str:
    return (
        "Below, a user sets a problem and an assistant solves it. The assistant reasons between <think> and </think>, "
        "then gives the result between <answer> and </answer>. The result is read from \\boxed{}.\n"
        f"User: {question}\nAssistant: <think>"
    )


def _rise_prompt(question: str) -> Messages:
    return [{"role": "system", "content": BOXED_SYSTEM}, {"role": "user", "content": question}]


@dataclass(frozen=True)
class Recipe:
    """Describes a paper's data: how a question becomes a prompt, and where each file comes from."""

    prompt: Callable[[str], str | Messages]
    files: dict[str, tuple[str, ...]]  # Maps each file's name to its `data_source`, followed by its URLs.


_MATH_VALIDATION = (_MATH, f"hf://{_MATH}?split=math_val")
RECIPES = {
    "acpo": Recipe(
        _acpo_prompt,
        {
            "train": ("open_reasoner_zero", f"{_ORZ}/orz_math_57k_collected.json"),
            "test1": ("math500", f"{_ORZ}/eval_data/math500.json"),
            "test2": ("aime2024", f"{_ORZ}/eval_data/aime2024.json"),
            "test_amc": ("amc", f"{_SUITE}/amc/{_ARROW}"),
            "test_minerva": ("minerva", f"{_SUITE}/minerva/{_ARROW}"),
            "test_aime2025": ("aime2025", f"{_AIME2025}-I", f"{_AIME2025}-II"),
        },
    ),
    "rise-math": Recipe(_rise_prompt, {"train": (_MATH, f"hf://{_MATH}?split=simplerl"), "test": _MATH_VALIDATION}),
    "rise-deepmath": Recipe(_rise_prompt, {"train": (_DEEPMATH, f"hf://{_DEEPMATH}"), "test": _MATH_VALIDATION}),
}


def prepare(recipe: Recipe, folder: Path, copies: dict[str, str]) -> Iterator[str]:
    """Write the recipe's parquet files into `folder`, and yield a summary line for each.

    `copies` maps a file's name to a local path that replaces its download. Nothing is written unless all can be read.
    """
    for name in copies.keys() - recipe.files.keys():
        raise UserError(f"--source: the recipe has no file {name}. Did you mean {nearest(name, recipe.files)}?")
    refuse_existing([folder / f"{name}.parquet" for name in recipe.files])
    read = {
        name: _read(name, [copies[name]] if name in copies else places) for name, (_, *places) in recipe.files.items()
    }
    trained = {comparable(problem.question) for problem in read["train"][0]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, (problems, skipped) in read.items():
        path, split = folder / f"{name}.parquet", "train" if name == "train" else "test"
        rows = [_row(recipe, recipe.files[name][0], split, *numbered) for numbered in enumerate(problems)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), partial_path(path))
        publish(partial_path(path), path)
        overlap = _describe_overlap(problems, trained) if split == "test" else ""
        yield f"{path}: {len(rows)} problems, {skipped} rows skipped{overlap}"


def _describe_overlap(problems: list[Problem], trained: set[str]) -> str:
    seen = [index for index, problem in enumerate(problems) if comparable(problem.question) in trained]
    return f", {len(seen)} also in the training set" + (f" (index {seen})" if seen else "")


def _read(name: str, places: list[str]) -> tuple[list[Problem], int]:
    """Return the problems at these URLs or paths, and the number of skipped rows."""
    with tempfile.TemporaryDirectory() as scratch:
        local = [download(name, place, Path(scratch)) if place.startswith("https://") else place for place in places]
        files = [read_problems(source, DataConfig(), needs_answer=True) for source in data_sources(name, local)]
    return [problem for file in files for problem in file.problems], sum(len(file.skipped) for file in files)


def refuse_existing(paths: list[Path]) -> None:
    """Raise a UserError if any of the paths exists."""
    for path in filter(Path.exists, paths):
        raise UserError(f"{path} already exists. Remove it, or choose another folder.")


def download(name: str, url: str, folder: Path) -> str:
    """Download a file into `folder` and return its path. `name` is the file's name for `--source`."""
    path = folder / url.rpartition("/")[2]
    try:
        path.write_bytes(httpx.get(url, follow_redirects=True, timeout=120).raise_for_status().content)
    except httpx.HTTPError as error:
        raise UserError(f"Cannot download {url}: {error}. Give a copy with --source {name}=PATH.") from error
    return str(path)


def _row(recipe: Recipe, source: str, split: str, index: int, problem: Problem) -> dict[str, Any]:
    """Return a problem as a row in verl's parquet schema."""
    question, answer = problem.question, str(problem.answer[0] if isinstance(problem.answer, list) else problem.answer)
    return {
        "data_source": source,
        "prompt": recipe.prompt(question),
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": {"split": split, "index": index, "question": question, "answer": answer},
    }
