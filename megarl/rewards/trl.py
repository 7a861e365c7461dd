"""Calls reward functions written for TRL, which take lists and return a list. Each response is a batch of one."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable
from inspect import Parameter
from typing import Any

from megarl.core.records import Problem, RewardContext
from megarl.rewards.results import RawResult

_TRAINER_ARGUMENTS = ("trainer_state", "environments")


class TrlReward:
    """Calls a function with the keywords that TRL's GRPOTrainer passes."""

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: dict[str, Parameter],
        takes_any_keyword: bool,
        already_given: Collection[str],
    ) -> None:
        self._function, self._parameters = function, parameters
        self._takes_any_keyword, self._already_given = takes_any_keyword, already_given
        for name in _TRAINER_ARGUMENTS:
            if name in parameters and parameters[name].default is Parameter.empty:
                raise TypeError(f"only TRL's own trainer has `{name}`")

    def __call__(self, problem: Problem, response: str, context: RewardContext) -> Any:
        logged: dict[str, Any] = {}
        offered = {name: [value] for name, value in _columns(problem).items()}
        arguments = self._select(offered | _episode_arguments(problem, response, context) | _loggers(logged))
        rewards = self._function(**arguments)
        return _await_result(rewards, logged) if inspect.isawaitable(rewards) else _result(rewards, logged)

    def _select(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Return the offered arguments that the function accepts. Raise LookupError if it needs another."""
        arguments = {}
        if self._takes_any_keyword:
            arguments = {name: value for name, value in offered.items() if name not in self._already_given}
        for name, parameter in self._parameters.items():
            if name in offered:
                arguments[name] = offered[name]
            elif parameter.default is Parameter.empty:
                raise LookupError(f"the reward needs `{name}`, and this row has only {', '.join(offered)}")
        return arguments


def _columns(problem: Problem) -> dict[str, Any]:
    """Return the problem's columns as its data file has them, along with verl's standard names."""
    columns = {"data_source": problem.source, "ground_truth": problem.answer, "extra_info": problem.extra_info}
    if problem.solution is not None:
        columns["solution"] = problem.solution
    columns.update(problem.extra_info or {})
    if problem.answer_field:
        cell = problem.answer if problem.raw_answer is None else problem.raw_answer
        column, *inner = problem.answer_field.split(".")
        columns[column] = _with_nested(columns.get(column), inner, cell)
    return columns


def _with_nested(container: Any, keys: list[str], value: Any) -> Any:
    """Return a copy of the nested dict with `value` at the path `keys`."""
    if not keys:
        return value
    others = container if isinstance(container, dict) else {}
    return {**others, keys[0]: _with_nested(others.get(keys[0]), keys[1:], value)}


def _episode_arguments(problem: Problem, response: str, context: RewardContext) -> dict[str, Any]:
    prompt = problem.prompt if context.prompt is None else context.prompt
    completion = response if isinstance(prompt, str) else [{"role": "assistant", "content": response}]
    arguments = {"prompts": [prompt], "completions": [completion]}
    if context.response_ids is not None:
        arguments["completion_ids"] = [context.response_ids.tolist()]
    return arguments


def _loggers(logged: dict[str, Any]) -> dict[str, Callable[..., None]]:
    """Return TRL's two logging callbacks, which both write to `logged`."""

    def log_metric(name: str, value: Any) -> None:
        logged[name] = value

    def log_extra(column: str, values: Iterable[Any]) -> None:
        logged[column] = next(iter(values), None)

    return {"log_metric": log_metric, "log_extra": log_extra}


async def _await_result(rewards: Awaitable[Any], logged: dict[str, Any]) -> RawResult:
    return _result(await rewards, logged)


def _result(rewards: Any, logged: dict[str, Any]) -> RawResult:
    if isinstance(rewards, str | dict) or not isinstance(rewards, Iterable):
        raise TypeError(f"a TRL reward returns a list with a number for each completion, not {rewards!r}")
    rewards = list(rewards)
    if len(rewards) != 1:
        raise ValueError(f"the reward returned {len(rewards)} numbers for one completion")
    return RawResult(rewards[0], logged=logged)
