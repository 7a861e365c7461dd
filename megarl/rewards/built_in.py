"""The built-in rewards. Each finds the response's final answer, and compares it with the row's gold answers."""

import contextlib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from megarl.config.schema import RewardConfig
from megarl.core.errors import UserError
from megarl.core.records import Problem, RewardContext, prompt_text
from megarl.data.boxed import last_boxed
from megarl.rewards import choice, gym, short_answers
from megarl.rewards.code import grading
from megarl.rewards.code.programs import find_program
from megarl.rewards.final_answers import (
    AnswerForm,
    answer_part,
    answer_span,
    asked_form,
    bare_answer,
    marked_answer,
    write_answer,
)
from megarl.rewards.gold import ANSWER_KEYS, accepted_answers, is_unknown_dict
from megarl.rewards.results import Grade

BuiltInReward = Callable[[Problem, str, RewardContext], float | Grade]

# The flags of a grade. Each is present, with the value 1, only where it applies.
FLAGS = ("no_answer", "unparsed_answer", "unparsed_gold", "comparison_error", "code_timeout", "code_crash")

_RISE_WRONG_ANSWER, _RISE_NO_ANSWER = -0.5, -1.0
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}")


@dataclass(frozen=True)
class _Entry:
    """One built-in reward. `_REWARDS`, at the end of this file, has an entry for each value of `reward.name`."""

    extract: Callable[[RewardConfig, Problem, str, RewardContext], str | None]
    score: Callable[[RewardConfig, Problem, str, RewardContext], float | Grade] | None  # None if a service scores.
    is_math: bool = False  # It compares answers with SymPy.
    reads_only_boxes: bool = False
    wrong_answer: float = 0.0
    default_form: AnswerForm = "boxed"  # The form of a gold response, if the prompt asks for none.
    gold: Callable[[RewardConfig, Problem], str] | None = None  # For a gold answer that needs translating.
    prepare: Callable[[], None] | None = None  # It runs once in each process, before any response is scored.


def load_built_in(config: RewardConfig) -> BuiltInReward:
    """Return the reward that `reward.name` names. Only the mathematical ones import SymPy."""
    entry = _REWARDS[config.name]
    assert entry.score, f"reward.name={config.name} has a scorer of its own"
    if entry.reads_only_boxes and config.answer_form not in ("auto", "boxed"):
        raise UserError(
            f"reward.name={config.name} reads only boxes, so reward.answer_form={config.answer_form} cannot be "
            "honoured. Remove that setting, or use reward.name=math."
        )
    if config.name == "code" and config.answer_form != "auto":
        raise UserError("reward.name=code reads blocks of code. Set reward.answer_form=auto for it.")
    if entry.is_math:
        from megarl.rewards import math_answers  # SymPy takes seconds to import.

        math_answers.self_test()
    if entry.prepare:
        entry.prepare()
    return functools.partial(entry.score, config)


def for_problem(config: RewardConfig, problem: Problem) -> RewardConfig:
    """Return the settings that score a problem. The default reward leaves one of reasoning-gym's to its own scorer."""
    return replace(config, name="reasoning_gym") if config.name == "math" and problem.gym_entry else config


def wrong_answer_reward(config: RewardConfig) -> float:
    """Return what the reward named by `reward.name` gives a wrong answer, summed over any terms."""
    return sum(part.weight * _REWARDS[part.config.name].wrong_answer for part in config.parts)


def extract_answer(config: RewardConfig, problem: Problem, response: str, context: RewardContext) -> str | None:
    """Return the final answer as the reward reads it, or None if there is none.

    This omits `math_lenient`'s last resort, a search of the running text, because that needs SymPy.
    """
    return _REWARDS[config.name].extract(config, problem, response, context)


def gold_response(config: RewardConfig, problem: Problem, context: RewardContext) -> str:
    """Return a response with the gold answer in the form that the prompt asks for, to test the reward with."""
    config = for_problem(config, problem)
    entry = _REWARDS[config.name]
    gold = next(iter(accepted_answers(problem.answer)), "")
    gold = last_boxed(gold) or gold.strip()
    if entry.gold:
        with contextlib.suppress(ValueError):  # Scoring the response raises it again, where it is reported.
            gold = entry.gold(config, problem)
    form = _asked_form(problem, context)
    if form is None and config.answer_form != "auto":
        form = config.answer_form  # The prompt may ask for it in words that are not recognised.
    if config.name == "reasoning_gym":  # Its answers can be grids, and its questions say nothing of the form.
        response = write_answer(gold, _gym_form(config, problem, context) or entry.default_form)
    else:
        response = write_answer(" ".join(gold.split()), form or entry.default_form)
    if context.reasoning and context.reasoning.is_opened_by_prompt:
        return f"{context.reasoning.closing}\n{response}"
    return response


def _extract_last_box(config: RewardConfig, problem: Problem, response: str, context: RewardContext) -> str | None:
    return last_boxed(response)


def _extract_math(config: RewardConfig, problem: Problem, response: str, context: RewardContext) -> str | None:
    if (text := answer_part(response, context.reasoning)) is None:
        return None
    answer = _marked_math_answer(config, problem, text, context)
    return bare_answer(text) if answer is None else answer


def _extract_choice(config: RewardConfig, problem: Problem, response: str, context: RewardContext) -> str | None:
    if (text := answer_part(response, context.reasoning)) is None:
        return None
    span, form = _span_and_form(config, problem, text, context)
    is_auto = config.answer_form == "auto"
    answer = marked_answer(span, form or "boxed", accepts_box=is_auto)
    if answer is None and is_auto:
        answer = choice.stated_answer(span)
    return choice.chosen_letter(answer, choice.read_options(problem.extra_info)[0]) if answer else None


def _extract_words(config: RewardConfig, problem: Problem, response: str, context: RewardContext) -> str | None:
    if (text := answer_part(response, context.reasoning)) is None:
        return None
    span, form = _span_and_form(config, problem, text, context)
    is_auto = config.answer_form == "auto"
    answer = marked_answer(span, form, accepts_box=is_auto) if form else None
    if answer is not None:
        return _LATEX_TEXT.sub(r"\1", answer)
    return span if is_auto and span else None


def _extract_gym(config: RewardConfig, problem: Problem, response: str, context: RewardContext) -> str | None:
    if (text := answer_part(response, context.reasoning)) is None:
        return None
    form = _gym_form(config, problem, context)
    if config.answer_form != "auto":
        return marked_answer(text, config.answer_form, accepts_box=False)
    marked = marked_answer(text, form or "tags", accepts_box=True) or answer_span(text)
    return (marked or text).strip() or None


def _extract_code(config: RewardConfig, problem: Problem, response: str, context: RewardContext) -> str | None:
    return find_program(response, context)


def _gym_form(config: RewardConfig, problem: Problem, context: RewardContext) -> AnswerForm | None:
    """Return the form that the text around the question asks for. In the question, `####` may be a maze's wall."""
    if config.answer_form != "auto":
        return config.answer_form
    return asked_form(prompt_text(context.prompt or "").replace(problem.question, ""))


def _span_and_form(
    config: RewardConfig, problem: Problem, text: str, context: RewardContext
) -> tuple[str, AnswerForm | None]:
    """Return the part of `text` that holds a short answer, and the form to look for inside that part."""
    span, form = short_answers.final_answer(text), _answer_form(config, problem, context)
    return span, None if form == "tags" else form  # `span` is already the content of the tags.


def _marked_math_answer(config: RewardConfig, problem: Problem, text: str, context: RewardContext) -> str | None:
    form = _answer_form(config, problem, context) or "boxed"
    return marked_answer(text, form, accepts_box=config.answer_form == "auto")


def _answer_form(config: RewardConfig, problem: Problem, context: RewardContext) -> AnswerForm | None:
    return _asked_form(problem, context) if config.answer_form == "auto" else config.answer_form


def _asked_form(problem: Problem, context: RewardContext) -> AnswerForm | None:
    return asked_form(problem.prompt if context.prompt is None else context.prompt)


def _gold_answers(problem: Problem) -> list[str]:
    if problem.gym_entry and problem.answer is None:
        raise ValueError("this reasoning-gym task has no gold answer. Use reward.name=reasoning_gym.")
    if is_unknown_dict(problem.answer):
        raise ValueError(
            f"the gold answer is a dict with none of the keys {', '.join(ANSWER_KEYS)}. "
            "Name the field inside it with a dotted data.answer_key."
        )
    return accepted_answers(problem.answer)


def _gold_letter(config: RewardConfig, problem: Problem) -> str:
    return min(choice.gold_letters(problem, config.choice_gold))


def _score_words(
    config: RewardConfig,
    problem: Problem,
    response: str,
    context: RewardContext,
    compare: Callable[[str, list[str]], float] = short_answers.exact_match,
) -> float:
    return compare(extract_answer(config, problem, response, context) or "", _gold_answers(problem))


def _score_choice(config: RewardConfig, problem: Problem, response: str, context: RewardContext) -> Grade:
    right = choice.gold_letters(problem, config.choice_gold)
    letter = extract_answer(config, problem, response, context)
    return {"score": 0.0, "no_answer": 1.0} if letter is None else {"score": float(letter in right)}


def _score_gym(config: RewardConfig, problem: Problem, response: str, context: RewardContext) -> Grade:
    return gym.grade(problem, _extract_gym(config, problem, response, context))


def _score_math(
    config: RewardConfig, problem: Problem, response: str, context: RewardContext, is_lenient: bool = False
) -> Grade:
    from megarl.rewards import math_answers

    golds, text = _gold_answers(problem), answer_part(response, context.reasoning) or ""
    if (answer := _marked_math_answer(config, problem, text, context)) is not None:
        return math_answers.grade(answer, golds)
    return math_answers.grade_unmarked(text, golds, is_lenient=is_lenient)


def _score_rise(config: RewardConfig, problem: Problem, response: str, context: RewardContext) -> Grade:
    """Score 1 for a right last box, -0.5 for a wrong one and -1 for none, as the RISE paper does."""
    from megarl.rewards import math_answers

    answer = extract_answer(config, problem, response, context)
    grade = math_answers.grade(answer, _gold_answers(problem), math_answers.TOLERANT)
    return grade | {"score": _RISE_NO_ANSWER if answer is None else grade["score"] or _RISE_WRONG_ANSWER}


_REWARDS = {
    "math": _Entry(_extract_math, _score_math, is_math=True),
    "math_lenient": _Entry(_extract_math, functools.partial(_score_math, is_lenient=True), is_math=True),
    "rise": _Entry(
        _extract_last_box, _score_rise, is_math=True, reads_only_boxes=True, wrong_answer=_RISE_WRONG_ANSWER
    ),
    "choice": _Entry(_extract_choice, _score_choice, gold=_gold_letter),
    "exact_match": _Entry(_extract_words, _score_words, default_form="tags"),
    "f1": _Entry(_extract_words, functools.partial(_score_words, compare=short_answers.f1), default_form="tags"),
    "judge": _Entry(_extract_words, score=None, default_form="tags"),
    "reasoning_gym": _Entry(_extract_gym, _score_gym, default_form="tags", prepare=gym.load),
    "code": _Entry(_extract_code, grading.grade, prepare=grading.prepare),
}
MATH_REWARDS = tuple(name for name, entry in _REWARDS.items() if entry.is_math)
