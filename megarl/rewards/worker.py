"""What runs inside a reward process, on its main thread, where reward files may use alarms."""

import functools
import importlib.util
import inspect
import math
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megarl.config.schema import RewardConfig
from megarl.errors import MegarlError, UserError, nearest
from megarl.files import user_path
from megarl.processes import die_with_parent
from megarl.records import Problem, Score

_function: Callable[..., Any]
_load_error: MegarlError | None = None


def initialize(config: RewardConfig) -> None:
    global _function, _load_error
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's processes block SIGTERM, which the pool uses.
    try:
        _function = _load_file(config) if config.path else _load_built_in(config.name)
    except MegarlError as error:
        _load_error = error  # The pool would discard it.


def check() -> None:
    if _load_error:
        raise _load_error


def score(problem: Problem, response: str, correct_at: float) -> Score:
    try:
        result = _function(
            data_source=problem.source,
            solution_str=response,
            ground_truth=problem.answer,
            extra_info=problem.extra_info,
        )
        details = result if isinstance(result, dict) else {"score": result}
        reward = float(details["score"])
        if not math.isfinite(reward):
            raise ValueError(f"the reward is {reward}")
        return Score(reward, bool(details.get("correct", reward >= correct_at)))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return Score(None, status="error", error=f"{type(error).__name__}: {error}"[:300])


def _load_built_in(name: str) -> Callable[..., Any]:
    from megarl.rewards import math_answers  # SymPy takes seconds to import.

    math_answers.self_test()
    return {"math": math_answers.math_reward, "math_lenient": math_answers.math_lenient_reward}[name]


def _load_file(config: RewardConfig) -> Callable[..., Any]:
    path = user_path(config.path).resolve()
    sys.path[:0] = [str(path.parent), str(Path.cwd())]  # Reward files import their siblings either way.
    spec = importlib.util.spec_from_file_location("megarl_user_reward", path)
    if spec is None or spec.loader is None:
        raise UserError(f"reward.path: {config.path} is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"reward.path: {config.path} fails to load: {type(error).__name__}: {error}") from error
    function = getattr(module, config.function, None)
    if not callable(function):
        names = [name for name, value in vars(module).items() if callable(value)]
        hint = f" Did you mean reward.function={nearest(config.function, names)}?" if names else ""
        raise UserError(f"reward.path: {config.path} has no function {config.function}.{hint}")
    return _with_arguments(function, config)


def _with_arguments(function: Callable[..., Any], config: RewardConfig) -> Callable[..., Any]:
    names = ("data_source", "solution_str", "ground_truth", "extra_info")
    try:
        inspect.signature(function).bind(**dict.fromkeys(names), **config.kwargs)
    except TypeError as error:
        raise UserError(
            f"reward.path: {config.function} in {config.path} must take the keywords "
            f"{', '.join([*names, *config.kwargs])} ({error})."
        ) from error
    return functools.partial(function, **config.kwargs)
