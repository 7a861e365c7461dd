"""`megarl serve`: trying a model with an OpenAI client."""

import json
import sys
from contextlib import suppress
from typing import Annotated

import typer

from megarl.config.load import load_any_config
from megarl.core.printable import printable
from megarl.core.records import Notice


def serve(
    model: Annotated[str, typer.Argument(help="A Hugging Face model, a checkpoint or an adapter.", show_default=False)],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as rollout.max_new_tokens=2048."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on loopback. 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="MEGARL_API_KEY", help="The key that clients must send. Default: any.")
    ] = None,
) -> None:
    """Serve a model on loopback, with OpenAI's chat API.

    Prompts and tool calls are handled as they are for an agent in training. Ctrl-C ends it.
    """
    config = load_any_config(None, [f"model.path={json.dumps(model, ensure_ascii=False)}", *(overrides or [])])
    from megarl.launch.serving import serve

    with suppress(KeyboardInterrupt):
        serve(config, port, api_key, _print)


def _print(notice: Notice) -> None:
    text = printable(notice.text)
    print(f"warning: {text}" if notice.warning else text, file=sys.stderr if notice.warning else sys.stdout, flush=True)
