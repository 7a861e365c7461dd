"""Checking `rollout.server_args` against SGLang's own argument parser, before any server starts."""

import argparse
import json
import subprocess
import sys
from collections.abc import Collection
from functools import cache

from megarl.core.errors import RunError, UserError, nearest
from megarl.engines.sglang.environment import build_environment
from megarl.planning.server_layout import flag_name

_TENSOR_PARALLEL = ("tp", "tp_size", "tensor_parallel_size")
# megarl sets these itself, or depends on their defaults. `config` names a file that could set any of them.
_RESERVED = (
    "model_path", "load_format", "host", "port", "nccl_port", "dtype", "device", "quantization", "api_key",
    "admin_api_key", "dp_size", "pp_size", "enable_deterministic_inference", "json_model_override_args",
    "enable_memory_saver", "config", *_TENSOR_PARALLEL,
)  # fmt: skip
_LORA = ("enable_lora", "max_lora_rank", "lora_target_modules", "lora_paths", "enable_weights_cpu_backup")
_RENDEZVOUS = ("node_rank", "dist_init_addr")  # With these, a server's nodes find each other.
_FIXES = dict.fromkeys(_TENSOR_PARALLEL, "Set rollout.tp instead.") | {
    "dp_size": "Set rollout.servers or rollout.attention_dp instead."
}


def check_server_args(names: Collection[str], spans_nodes: bool = False, has_adapters: bool = False) -> None:
    """Raise UserError for a key of `rollout.server_args` that SGLang does not know, or that megarl reserves."""
    reserved = _RESERVED + _RENDEZVOUS * spans_nodes + _LORA * has_adapters
    for name in names:  # This needs no parser, so it is reported at once.
        _refuse_reserved(name, flag_name(name), reserved)
    for name in names:
        flag, flags = flag_name(name), sglang_flags()
        # SGLang would accept an abbreviation, but megarl's own defaults are overridden only by a flag's full name.
        if flag not in flags:
            raise UserError(f"rollout.server_args.{name} is not an SGLang flag. Did you mean {nearest(flag, flags)}?")
        _refuse_reserved(name, flags[flag], reserved)


@cache
def sglang_flags() -> dict[str, str]:
    """Return every flag that SGLang's parser accepts, with the argument that it sets. Aliases set the same one.

    The parser is built in a subprocess, because importing SGLang imports torch and patches transformers.
    """
    variables = build_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-m", __name__], env=variables, capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise RunError(
            f"rollout.server_args cannot be checked, because SGLang fails to import: {cause}\n"
            "Run `make install-sglang`."
        )
    flags: dict[str, str] = json.loads(result.stdout.splitlines()[-1])  # Libraries may print before it.
    return flags


def _refuse_reserved(name: str, argument: str, reserved: Collection[str]) -> None:
    if argument in reserved:
        fix = _FIXES.get(argument, "Remove it.")
        raise UserError(f"rollout.server_args.{name} cannot be set, because megarl depends on its value. {fix}")


def _print_flags() -> None:
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(add_help=False)
    ServerArgs.add_cli_args(parser)
    print(json.dumps({flag_name(flag): action.dest for action in parser._actions for flag in action.option_strings}))


if __name__ == "__main__":
    _print_flags()
