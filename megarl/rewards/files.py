"""Loads a user's reward function, and adapts it to one interface whether it was written for verl or TRL."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from inspect import Parameter
from typing import Any

from megarl.core.errors import UserError
from megarl.core.plugins import find_callable, load_module
from megarl.core.records import Problem, RewardContext
from megarl.rewards import trl

Reward = Callable[[Problem, str, RewardContext], Any]  # It returns a result, or an awaitable that gives one.

_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
_FORMS = (
    f"must take the keywords {', '.join(_KEYWORDS)} or some of them, as in verl; "
    "or two arguments, the response and then the answer; or completions and a row's columns, as in TRL"
)
# Two arguments may have any names, except those which show that the function expects something else in that place.
_PROMPT_NAMES = ("prompt", "question", "query", "problem")
_RESPONSE_NAMES = ("response", "completion", "prediction", "predicted", "pred", "predict_str", "model_output")
_ANSWER_WORDS = {"gold", "gt", "truth", "true", "correct", "reference", "ref", "label", "target", "expected"}
_BATCH_NAMES = ("prompts", "data_sources", "solution_strs", "ground_truths", "responses", "predictions")


def load_reward_file(setting: str, location: str, name: str, kwargs: dict[str, Any]) -> Reward:
    """Load the function `name` from a file or module. Raise UserError, naming `setting`, if it cannot be used."""
    module = load_module(setting, location)
    if name in ("reward_func", "ver_reward_func") and not hasattr(module, name) and hasattr(module, "compute_score"):
        name = "compute_score"  # What verl's files call it.
    function = find_callable(setting, module, name)
    function = getattr(function, "_function", function)  # Unwrap @ray.remote: this is already a separate process.
    try:
        return _as_reward(function, kwargs)
    except (TypeError, ValueError) as error:
        raise UserError(f"{setting}: {name} in {location} {_FORMS}. It fits none of these: {error}.") from error


def _as_reward(function: Callable[..., Any], kwargs: dict[str, Any]) -> Reward:
    """Choose a calling convention from the signature. Raise TypeError with the reason if none fits."""
    signature = inspect.signature(function)
    signature.bind_partial(**kwargs)
    configured = functools.partial(function, **kwargs)
    with contextlib.suppress(TypeError):  # A function that can take all of verl's keywords gets them.
        signature.bind(**dict.fromkeys(_KEYWORDS), **kwargs)
        return functools.partial(_call_verl, configured, (), _KEYWORDS)

    takes_any_keyword = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    parameters = {
        name: parameter
        for name, parameter in signature.parameters.items()
        if name not in kwargs and parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    }
    is_trl = parameters.keys() & {"completions", "completion_ids"} or ("prompts" in parameters and takes_any_keyword)
    if is_trl and "solution_str" not in parameters:
        signature.bind(**dict.fromkeys(parameters), **kwargs)
        return functools.partial(_call_trl, trl.TrlReward(configured, parameters, takes_any_keyword, kwargs.keys()))

    by_position = _positional_keywords(parameters)
    taken = {*by_position, *list(parameters)[: len(by_position)]}
    by_name = [name for name in _KEYWORDS if name not in taken and (takes_any_keyword or name in parameters)]
    signature.bind(*by_position, **dict.fromkeys(by_name), **kwargs)
    if "solution_str" not in (*by_position, *by_name) and (not parameters or parameters.keys() - set(_KEYWORDS)):
        raise TypeError("no argument would get the response")
    return functools.partial(_call_verl, configured, by_position, by_name)


def _positional_keywords(parameters: dict[str, Parameter]) -> tuple[str, ...]:
    """Return which of verl's values to pass by position, to leading parameters that do not use verl's names."""
    unfilled = [
        name
        for name, parameter in parameters.items()
        if parameter.default is Parameter.empty
        and (name not in _KEYWORDS or parameter.kind is Parameter.POSITIONAL_ONLY)
    ]
    if not unfilled:
        return ()
    names = list(parameters)
    keywords = _KEYWORDS[:3] if names[0] == "data_source" else _KEYWORDS[1:3]
    if len(names) < len(keywords):
        raise TypeError(f"it is not clear what `{unfilled[0]}` is")
    for name, keyword in zip(names, keywords, strict=False):
        if name != keyword and (_suggests_another_value(name, keyword) or name not in unfilled):
            raise TypeError(f"`{name}` stands where {keyword} would go")
    if left := [name for name in unfilled if name not in names[: len(keywords)]]:
        raise TypeError(f"`{left[0]}` has no value; give it a default, or set it in reward.kwargs")
    return keywords


def _suggests_another_value(name: str, keyword: str) -> bool:
    """Return whether a parameter's name shows that it expects something other than the value `keyword`."""
    if name in (*_KEYWORDS, *_PROMPT_NAMES, *_BATCH_NAMES):
        return True
    if keyword == "ground_truth":
        return name in _RESPONSE_NAMES
    return not _ANSWER_WORDS.isdisjoint(name.split("_"))


def _call_verl(
    function: Callable[..., Any],
    by_position: Collection[str],
    by_name: Collection[str],
    problem: Problem,
    response: str,
    context: RewardContext,
) -> Any:
    values = {
        "data_source": problem.source,
        "solution_str": response,
        "ground_truth": problem.answer,
        "extra_info": _extra_info(problem, context),
    }
    return function(*[values[name] for name in by_position], **{name: values[name] for name in by_name})


def _call_trl(reward: trl.TrlReward, problem: Problem, response: str, context: RewardContext) -> Any:
    return reward(replace(problem, extra_info=_extra_info(problem, context)), response, context)


def _extra_info(problem: Problem, context: RewardContext) -> dict[str, Any]:
    return {"num_turns": context.num_turns, **(problem.extra_info or {})}
