"""`megarl recipes`: listing the configs that ship with megarl."""

from megarl.config import recipes as shipped


def recipes() -> None:
    """List the built-in configs.

    The train, eval and plan commands accept these names in place of a file.
    """
    for name, path in shipped.recipes().items():
        about = path.read_text().partition("\n")[0].removeprefix("# ").partition(". ")[0].removesuffix(".")
        print(f"{name:<32}{about}")
