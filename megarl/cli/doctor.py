"""`megarl doctor`: showing the installation and the hardware, and checking that a run would work here."""

import platform
from typing import Annotated

import typer

from megarl.config.schema import Config
from megarl.core.errors import RunError, UserError
from megarl.core.version import __version__
from megarl.launch.devices import describe_machine, installed_version
from megarl.launch.machine_checks.checks import CHECKS
from megarl.launch.machine_checks.findings import RunNeeds
from megarl.planning.hardware import Machine, fp8_recipes
from megarl.planning.memory import GIB

_REQUIRED = ("torch", "megatron-core", "transformers", "ray", "math-verify")
_OPTIONAL = {
    "sglang": "for rollout.engine=sglang, the default on a GPU: make install-sglang",
    "fla-core": "for Qwen3.5 on a GPU: make install-fla",
    "nvidia-modelopt": "for `megarl quantize`: make install-quantize",
    "reasoning-gym": "for reasoning-gym: sources: make install-reasoning-gym",
    "tensorboard": "for tracking.loggers: make install-trackers",
    "wandb": "for tracking.loggers: make install-trackers",
}


def doctor(
    run: Annotated[
        bool, typer.Option("--run", help="Also train a tiny model, to test weight sync, saving and resuming.")
    ] = False,
) -> None:
    """Check this machine's packages, GPUs, compilers and limits.

    Each problem is shown with its fix. The exit status is 1 only if a run with the default settings would fail here.
    """
    cuda_error = None
    try:
        machine = describe_machine()
    except UserError as error:
        machine, cuda_error = describe_machine(gpus_per_node=0), str(error)
    config = Config()
    config.rollout.engine = "sglang" if run else "auto"
    needs = RunNeeds(config, machine)
    for name, text in _describe(machine, cuda_error).items():
        _show(name, text)
    required = [*_REQUIRED, "sglang"] if needs.sglang else _REQUIRED
    failed = [name for name in required if not installed_version(name)]
    if cuda_error:
        failed.append("GPUs")
    failed += _show_checks(needs)
    if failed:
        raise RunError(f"A run on this machine would fail. See above for the fix: {', '.join(failed)}.")
    if run:
        from megarl.launch.machine_checks.trial import run_trial

        where = f"on {len(machine.gpus)} GPU(s)" if machine.gpus else "on the CPU, since there is no GPU"
        _show("trial", f"a tiny random model, through Ray, Megatron and SGLang, {where}")
        run_trial(needs.gpu, lambda stage, seen: _show(f"trial: {stage}", f"passed: {seen}"))


def _show_checks(needs: RunNeeds) -> list[str]:
    """Run and print every check, and return the names of those that would stop the run."""
    failed = []
    for check in CHECKS:
        found = check.inspect(needs)
        if not found.fix:
            _show(check.name, found.seen)
            continue
        kind = "note" if not check.is_needed(needs) else "problem" if found.stops_run else "warning"
        _show(check.name, f"{kind}: {found.seen}. {found.fix}")
        if kind == "problem":
            failed.append(check.name)
    return failed


def _show(name: str, text: str) -> None:
    print(f"{name:<20}{text}", flush=True)


def _describe(machine: Machine, cuda_error: str | None) -> dict[str, str]:
    """Return a line of text for each package's version, the memory, the GPUs and the FP8 recipes."""
    lines = {"megarl": __version__, "python": platform.python_version()}
    lines |= {name: installed_version(name) or "missing: make install" for name in _REQUIRED}
    lines |= {name: installed_version(name) or f"not installed; {advice}" for name, advice in _OPTIONAL.items()}
    te = installed_version("transformer-engine")
    if te and not machine.has_te:
        te += " without its torch extension, which breaks Megatron on a GPU: make install-te, or remove it"
    lines["transformer-engine"] = te or "not installed; for FP8 and fused layers: make install-te, or the Docker image"
    lines["apex"] = (
        "installed, with its CUDA extensions"
        if machine.has_apex
        else "not installed; optional, and in the Docker image"
    )
    lines["host memory"] = f"{machine.host_bytes / GIB:.0f} GiB"
    lines["GPUs"] = f"problem: {cuda_error}" if cuda_error else "none, so runs use the CPU"
    if machine.gpus:
        major, minor = machine.capability
        size = f"{machine.gpu_bytes / GIB:.0f} GiB, compute capability {major}.{minor}"
        lines["GPUs"] = f"{len(machine.gpus)} x {machine.gpu_name}, {size}"
    recipes = ", ".join(fp8_recipes(machine.capability))
    lines["FP8 recipes"] = (
        (recipes if machine.has_te else f"none without Transformer Engine; the GPU supports {recipes}")
        if recipes
        else "none"
    )
    return lines
