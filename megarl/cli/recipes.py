"""`megarl recipes`: listing the configs that ship with megarl."""

from typing import Annotated

import typer

from megarl.config import recipes as shipped


def recipes(
    folder: Annotated[
        bool, typer.Option("--folder", help="Print only the folder that holds conf/ and examples/.")
    ] = False,
) -> None:
    """List the built-in configs.

    The train, eval and plan commands accept these names in place of a file.
    """
    if folder:
        return print(shipped.SHIPPED)
    for name, path in shipped.recipes().items():
        about = path.read_text().partition("\n")[0].removeprefix("# ").partition(". ")[0].removesuffix(".")
        print(f"{name:<32}{about}")
