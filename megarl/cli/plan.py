"""`megarl plan`: estimating a config's memory, and finding the parallel layouts that fit."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from megarl.checkpoint.model_folder import open_architecture
from megarl.config.load import load_any_config
from megarl.core.errors import UserError, nearest
from megarl.planning.flops import GPUS
from megarl.planning.memory import GIB

_SHOWN_LAYOUTS = 8


def plan(
    conf: Annotated[
        Path, typer.Argument(help="A YAML config file, or a name from `megarl recipes`.", show_default=False)
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings that override the config, such as parallel.tp=2."),
    ] = None,
    gpu: Annotated[str, typer.Option(help=f"The type of GPU: {', '.join(GPUS)}.")] = "H100",
    gpus: Annotated[
        int | None, typer.Option(min=1, help="The total number of GPUs. Default: the config's, or 8 per node.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    """Estimate memory, and list the layouts and servers that fit.

    It needs no GPU, and does not download the model's weights.
    """
    from megarl.planning.plan import plan, spread_gpus

    config = load_any_config(conf, overrides or [])
    if gpu.upper() not in GPUS:
        raise UserError(f"--gpu must be one of {', '.join(GPUS)}. Did you mean {nearest(gpu.upper(), GPUS)}?")
    per_node = spread_gpus(config, gpus)
    result = plan(config, open_architecture(config.model.path, "model.path"), gpu.upper(), per_node)
    print(json.dumps(result) if as_json else "\n".join(_describe(result)))


def _describe(result: dict[str, Any]) -> list[str]:
    """Return the plan as lines of text."""

    def settings(layout: dict[str, int]) -> str:
        return " ".join(f"parallel.{name}={layout[name]}" for name in ("tp", "pp", "cp", "ep"))

    def sizes(parts: dict[str, int]) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {size / GIB:.1f}" for name, size in parts.items())

    lines = [
        f"{result['parameters']:,} parameters on {result['gpus']} {result['gpu']} of "
        f"{result['gpu_bytes'] / GIB:.0f} GiB, with rows of up to {result['longest_row']:,} tokens\n"
    ]
    if "problem" in result:
        lines.append(f"The config's layout cannot run: {result['problem']}")
    else:
        verdict = "fits" if result["fits"] else "does not fit"
        lines.append(
            f"{settings(result['layout'])} {verdict}, at train.max_tokens={result['max_tokens']}. GiB on a GPU:"
        )
        lines += [f"  {name:<8}{sum(p.values()) / GIB:6.1f}  {sizes(p)}" for name, p in result["memory"].items()]
        lines.append(f"GiB of host memory on a node: {sizes(result['host_memory'])}")
    lines += _describe_servers(result)
    if not result["layouts"] and result["server_layouts"] and not (result["servers"] or {}).get("fits"):
        return [*lines, "\nPlan again with such servers, to see the trainer's layouts."]
    if not result["layouts"]:
        return [*lines, "\nNo layout fits. Add GPUs, set train.recompute=full, or lower the lengths."]
    lines.append(f"\n{len(result['layouts'])} layouts fit. The first is recommended:")
    return lines + [
        f"  {settings(found)}  {found['peak_bytes'] / GIB:.1f} GiB" for found in result["layouts"][:_SHOWN_LAYOUTS]
    ]


def _describe_servers(result: dict[str, Any]) -> list[str]:
    """Return the lines about the config's servers, and about those that fit if the recommended ones differ."""

    def settings(servers: dict[str, int]) -> str:
        sizes = [f"rollout.{name}={servers[name]}" for name in ("ep", "attention_dp") if servers[name] > 1]
        return " ".join([f"rollout.tp={servers['tp']}", *sizes])

    def cache(servers: dict[str, int]) -> str:
        return f"{servers['cache_tokens']:,} tokens, or {servers['cache_rows']:,} longest rows"

    lines, own, options = [], result["servers"], result["server_layouts"]
    if own and own["fits"]:
        lines += [
            f"\n{own['count']} server(s) of {settings(own)}, each on {own['nodes']} node(s):",
            f"  GiB on a GPU: weights {own['weight_bytes'] / GIB:.1f}, KV cache {own['cache_bytes'] / GIB:.1f}",
            f"  A server caches {cache(own)}. A rollout sends it {own['load_rows']:,} at once",
        ]
    if options and own != options[0]:
        lines.append("\nThese servers fit. The first is recommended:")
        lines += [f"  {settings(each)}  {each['count']} server(s), each caching {cache(each)}" for each in options]
    return lines
