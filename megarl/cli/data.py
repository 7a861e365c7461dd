"""`megarl data`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from megarl.config.schema import DataConfig
from megarl.data.problems import read_problems
from megarl.data.readers import data_sources
from megarl.errors import RunError
from megarl.files import explain_write_error
from megarl.tracking.logs import output_to_stderr

data = typer.Typer(no_args_is_help=True, help="Check and build data files.", rich_markup_mode=None)


@data.command()
def check(
    file: Annotated[str, typer.Argument(help="A file, a saved data set's folder, or hf://NAME.", show_default=False)],
    prompt_key: Annotated[str | None, typer.Option(help="As data.prompt_key.")] = None,
    answer_key: Annotated[str | None, typer.Option(help="As data.answer_key.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a file is read as."""
    (source,) = data_sources("FILE", file)
    with output_to_stderr():
        read = read_problems(source, DataConfig(prompt_key=prompt_key, answer_key=answer_key), needs_answer=True)
    examples = [{"prompt": problem.prompt, "answer": _as_text(problem.answer)} for problem in read.problems[:3]]
    if as_json:
        print(json.dumps({"rows": len(read.problems), "skipped": len(read.skipped), "examples": examples}))
        return
    print(f"{len(read.problems)} rows, {len(read.skipped)} skipped", *read.skipped[:10], sep="\n  ")
    for example in examples:
        print(f"\nprompt: {example['prompt']}\nanswer: {example['answer']}")


@data.command()
def prepare(
    recipe: Annotated[Literal["acpo", "rise-math", "rise-deepmath"], typer.Argument(help="Whose files to build.")],
    folder: Annotated[Path, typer.Argument(help="Where they go.")],
    source: Annotated[
        list[str] | None, typer.Option(metavar="FILE=PATH", help="A local copy, such as train=orz.json.")
    ] = None,
) -> None:
    """Build a recipe's parquet files, and report test problems that are also trained on."""
    from megarl.data.prepare import RECIPES, prepare

    copies = {name: path for name, _, path in (pair.partition("=") for pair in source or [])}
    try:
        print(*prepare(RECIPES[recipe], folder, copies), sep="\n")
    except OSError as error:
        raise RunError(explain_write_error(folder, error)) from error


def _as_text(answer: object) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str)
