"""`megarl data`: checking a data file, building a recipe's data, and indexing a search corpus."""

import asyncio
import json
import re
import sys
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
import typer

from megarl.config.load import load_any_config
from megarl.config.schema import Config
from megarl.core.errors import RunError, UserError
from megarl.core.files import explain_write_error
from megarl.core.printable import printable
from megarl.core.records import prompt_text
from megarl.data.prompts import templated_prompt
from megarl.data.reading.readers import data_sources
from megarl.tracking.logs import output_to_stderr

if TYPE_CHECKING:
    from megarl.launch.data_check import FileReport

_QUANTILES = {"min": 0, "median": 0.5, "99%": 0.99, "max": 1}

data = typer.Typer(no_args_is_help=True, help="Check, build and index data files.", rich_markup_mode=None)


@data.command()
def check(
    file: Annotated[
        str | None,
        typer.Argument(help="A source, as in data.train. Default: the data of --conf.", show_default=False),
    ] = None,
    prompt_key: Annotated[
        str | None, typer.Option(help="The field that holds the prompt, like data.prompt_key.")
    ] = None,
    answer_key: Annotated[
        str | None, typer.Option(help="The field that holds the gold answer, like data.answer_key.")
    ] = None,
    conf: Annotated[
        Path | None, typer.Option(help="A config whose model, data settings and reward the check uses.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the row counts and first examples as JSON.")] = False,
) -> None:
    """Show how a data file is read, and warn of problems in it."""
    from megarl.launch.data_check import check_data

    if file is None and conf is None:
        raise UserError("Name a file to check, or give a config with --conf.")
    source = None if file is None else data_sources("FILE", file)[0]
    config = load_any_config(conf, []) if conf else Config()
    config.data.prompt_key = prompt_key or config.data.prompt_key
    config.data.answer_key = answer_key or config.data.answer_key
    with output_to_stderr():
        report = asyncio.run(check_data(config, source, has_model=conf is not None))
    if as_json:
        examples = [{"prompt": prompt, "answer": _as_text(answer)} for prompt, answer in report.examples]
        rows = sum(map(len, report.problems))
        print(json.dumps({"rows": rows, "skipped": len(report.skipped), "examples": examples}), flush=True)
    else:
        _print_report(report, config)
    for notice in report.notices:
        print(printable(f"warning: {notice.text}" if notice.warning else notice.text), file=sys.stderr)


def _print_report(report: "FileReport", config: Config) -> None:
    """Print the row counts, the prompts' lengths, the number of duplicates and the first examples."""
    from megarl.rollout.data_checks import END_OF_PROMPT

    characters, prompts, pairs = [], set(), set()
    for problem in chain.from_iterable(report.problems):
        text = prompt_text(templated_prompt(problem, config.data))
        characters.append(len(text))
        prompts.add(hash(text))
        pairs.add(hash((text, _as_text(problem.answer))))
    print(f"{len(characters)} rows, {len(report.skipped)} skipped", *map(printable, report.skipped[:10]), sep="\n  ")
    lengths = report.token_counts or characters
    quantiles = ", ".join(f"{name} {np.quantile(lengths, q, method='lower')}" for name, q in _QUANTILES.items())
    print(f"{'tokens' if report.token_counts else 'characters'} in a prompt: {quantiles}")
    repeats, with_new_answer = len(characters) - len(prompts), len(pairs) - len(prompts)
    print(f"{repeats} rows repeat an earlier prompt, {with_new_answer} of them with a new answer")
    end = END_OF_PROMPT if report.token_counts else ""
    for prompt, answer in report.examples:
        print(printable(f"\nprompt: {prompt}{end}\nanswer: {_as_text(answer)}"), flush=True)


@data.command()
def prepare(
    recipe: Annotated[
        Literal["acpo", "rise-math", "rise-deepmath", "asearcher", "xquad"],
        typer.Argument(help="The data set to build."),
    ],
    folder: Annotated[Path, typer.Argument(help="The folder that gets the files.")],
    source: Annotated[
        list[str] | None,
        typer.Option(metavar="[FILE=]PATH", help="Use a local copy instead of a download, such as train=orz.json."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="The most rows to write. Only for asearcher and xquad.")
    ] = None,
) -> None:
    """Build a recipe's data files.

    For the maths recipes, it also reports test problems that are in the training set.
    """
    from megarl.data.prepare import RECIPES, prepare
    from megarl.data.prepare_questions import prepare_asearcher, prepare_xquad

    pairs = (given if re.match(r"\w+=", given) else f"train={given}" for given in source or [])
    copies = {name: path for name, _, path in (pair.partition("=") for pair in pairs)}
    if recipe in RECIPES:
        if limit:
            raise UserError("--limit works only with asearcher and xquad. Remove it.")
        lines = prepare(RECIPES[recipe], folder, copies)
    elif copies.keys() - {"train"}:
        raise UserError(f"--source: {recipe} has one source. Give only its path.")
    else:
        lines = (prepare_xquad if recipe == "xquad" else prepare_asearcher)(folder, copies.get("train"), limit)
    try:
        print(*map(printable, lines), sep="\n")
    except OSError as error:
        raise RunError(explain_write_error(folder, error)) from error


@data.command()
def index(
    files: Annotated[list[str], typer.Argument(help='JSON lines of {"title", "text"}, or HotpotQA or SQuAD files.')],
    folder: Annotated[Path, typer.Argument(help="A new folder for the index. Set tools.corpus to it.")],
) -> None:
    """Build the BM25 index of a search corpus.

    Runs that are given the index do not have to build it themselves.
    """
    from megarl.envs.agent.research.corpus import write_index

    try:
        print(f"{folder}: {write_index(files, folder)} passages")
    except OSError as error:
        raise RunError(explain_write_error(folder, error)) from error


def _as_text(answer: object) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str)
