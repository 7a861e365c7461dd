"""Warns, before the first step, of rows that would make a run learn or measure the wrong thing."""

import asyncio
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from megarl.config.rules import plugin_references
from megarl.config.schema import Config
from megarl.config.sections.reward import RewardPart
from megarl.core.errors import UserError
from megarl.core.records import Notice, Problem, prompt_text
from megarl.data.leaks import find_leaked_solutions, find_train_overlap, shared_instructions
from megarl.data.prompts import PromptSet
from megarl.envs.preview import Preview, Prompted
from megarl.rewards.built_in import MATH_REWARDS, gold_response
from megarl.rewards.code.grading import check_tests
from megarl.rewards.gold import is_ambiguous
from megarl.rewards.scorer import Scorer, open_scorer

ROWS_PER_FILE = 64  # The most rows of one file that are sampled and graded.
_SAMPLED_ROWS = 512  # The limit over all files.
SCANNED_ROWS = 200_000  # The most training rows, and the most held-out rows, that are compared as text.
END_OF_PROMPT = "[the response starts here]"  # Printed after a prompt, to make trailing whitespace visible.
_QUOTED_CHARACTERS = 70


def spread(numbers: range, count: int) -> range:
    """Return at most `count` of the numbers, evenly spaced from the first."""
    return numbers[:: max(1, math.ceil(len(numbers) / count))]


def sample_rows(prompt_sets: Sequence[PromptSet]) -> list[Prompted]:
    """Return evenly spaced rows of every file, the first row first."""
    files = [(prompts, numbers) for prompts in prompt_sets for numbers in prompts.files]
    count = max(1, min(ROWS_PER_FILE, _SAMPLED_ROWS // max(len(files), 1)))
    return [(prompts.problems[n], prompts.ids[n]) for prompts, numbers in files for n in spread(numbers, count)]


def decode_prompt(tokenizer: Any, preview: Preview) -> str:
    """Return the text of the ids that the model gets, with its control tokens."""
    assert preview.ids is not None
    return str(tokenizer.decode(preview.ids.tolist(), clean_up_tokenization_spaces=False))


def show_prompt(tokenizer: Any, preview: Preview) -> Notice:
    """Return a notice that shows a prompt as the model gets it."""
    return Notice(f"the first prompt, as the model sees it:\n{decode_prompt(tokenizer, preview)}{END_OF_PROMPT}")


async def check_sample(config: Config, previews: list[Preview], scorer: Scorer) -> list[Notice]:
    """Warn of prompts that hold their solution, and of rows whose own answer the built-in reward fails on."""
    problems = [preview.problem for preview in previews]
    prompts = [prompt_text(preview.context.prompt or "") for preview in previews]
    warnings = []
    if leaked := find_leaked_solutions(problems, prompts):
        warnings.append(
            f"{len(leaked)} of {len(previews)} sampled prompts hold their own solution, such as {_name(leaked[0])}. "
            "Check data.prompt_key and data.template"
        )
    answered = [preview for preview in previews if preview.problem.answer is not None]
    for part in _built_in_parts(config):
        if part.config.name == "code":
            warnings += _check_tests(part, problems)
        elif config.reward.terms:  # The other terms may cost money, or reject a response that is only an answer.
            async with open_scorer(replace(part.config, workers=1)) as own_scorer:
                warnings += await _grade_own_answers(part, answered, own_scorer)
        else:
            warnings += await _grade_own_answers(part, answered, scorer)
    return [Notice(text, warning=True) for text in warnings]


def check_files(
    config: Config, problem_sets: list[Sequence[Problem]], unused_fields: dict[str, list[str]]
) -> list[Notice]:
    """Warn of unused fields and of ambiguous answers."""
    notices = [_unused(config, file, fields) for file, fields in unused_fields.items() if fields]
    if any(part.config.name in MATH_REWARDS for part in _built_in_parts(config)):
        doubtful = [each for problems in problem_sets for each in _scanned(problems) if is_ambiguous(each.answer)]
        doubtful = [problem for problem in doubtful if not problem.gym_entry]  # Their own scorers read them.
        if doubtful:
            text = (
                f"{len(doubtful)} answers could be a decimal or a list, and are read as a list: "
                f"{_name_answers(doubtful)}. Write a decimal with a point, and a list with a space after each comma"
            )
            notices.append(Notice(text, warning=True))
    return notices


def check_overlap(config: Config, train: Sequence[Problem], held_out: Sequence[Problem]) -> list[Notice]:
    """Warn of held-out problems that are also trained on."""
    if not train or not held_out:
        return []
    instructions = [
        shared_instructions(problems[number] for number in spread(range(len(problems)), _SAMPLED_ROWS))
        for problems in (held_out, train)
    ]
    if not (
        seen := find_train_overlap(list(_scanned(held_out)), _scanned(train), config.data, set().union(*instructions))
    ):
        return []
    at_least = "at least " if max(len(train), len(held_out)) > SCANNED_ROWS else ""
    text = (
        f"{at_least}{len(seen)} of {len(held_out)} held-out problems are also trained on, such as {_name(seen[0])}. "
        "Remove them from data.train, or the held-out accuracy will be too high"
    )
    return [Notice(text, warning=True)]


async def _grade_own_answers(part: RewardPart, previews: list[Preview], scorer: Scorer) -> list[str]:
    """Score each row's reference answer as if the model had given it, and warn where that is not correct."""
    responses = [gold_response(part.config, preview.problem, preview.context) for preview in previews]
    scores = await asyncio.gather(
        *(scorer.score(each.problem, text, each.context) for each, text in zip(previews, responses, strict=True))
    )
    graded = list(zip((preview.problem for preview in previews), responses, scores, strict=True))
    failed = [(problem, score.error) for problem, _, score in graded if score.reward is None]
    wrong = [(problem, text) for problem, text, score in graded if score.reward is not None and not score.correct]
    unparsed = [problem for problem, _, score in graded if score.extras.get("unparsed_gold")]
    reward, of_sample = f"{part.key}.name={part.config.name}", f"of {len(previews)} sampled rows"
    warnings = []
    if failed:
        problem, error = failed[0]
        warnings.append(f"{reward} cannot score {len(failed)} {of_sample}, such as {_name(problem)}: {error}")
    if wrong:
        problem, response = wrong[0]
        warnings.append(
            f"{reward} scores the row's own answer as wrong for {len(wrong)} {of_sample}, such as "
            f"{_quote(response.splitlines()[-1])} for {_name(problem)}. Make the prompt ask for a form that it reads, "
            "or change reward.name, reward.answer_form or reward.correct_at"
        )
    if unparsed:
        warnings.append(
            f"{reward} cannot parse the answer of {len(unparsed)} {of_sample}, so only the same text is right: "
            f"{_name_answers(unparsed)}. For answers in words, set reward.name=exact_match"
        )
    return warnings


def _check_tests(part: RewardPart, problems: list[Problem]) -> list[str]:
    """Warn of rows whose tests cannot be run, and raise UserError if that is all of them."""
    faults = []
    for problem in problems:
        try:
            check_tests(problem)
        except ValueError as error:
            faults.append(f"{_name(problem)}: {error}")
    if not faults:
        return []
    text = f"{part.key}.name=code cannot score {len(faults)} of {len(problems)} sampled rows, such as {faults[0]}"
    if len(faults) == len(problems):
        raise UserError(text)
    return [text]


def _built_in_parts(config: Config) -> list[RewardPart]:
    """Return the built-in rewards that score the rows. A judge is left out: it costs money, and has its own check."""
    if _has_own_environment(config):
        return []
    return [part for part in config.reward.parts if not part.config.path and part.config.name != "judge"]


def _has_own_environment(config: Config) -> bool:
    return "rollout.environment" in dict(plugin_references(config)) or bool(config.agent.function)


def _unused(config: Config, file: str, fields: list[str]) -> Notice:
    names = ", ".join(fields)
    if config.reward.has_files or _has_own_environment(config) or config.agent.command:
        return Notice(f"{file}: these fields are not in the prompt, and reach your code in extra_info: {names}")
    if "code" in config.reward.built_in_names:  # Its tests are among them, and must stay out of the prompt.
        return Notice(f"{file}: these fields are not in the prompt: {names}")
    advice = "If the model needs one, put its name in braces in data.template"  # No example: it could be an answer.
    return Notice(f"{file}: these fields are unused: {names}. {advice}", warning=True)


def _scanned(problems: Sequence[Problem]) -> Iterable[Problem]:
    return (problems[number] for number in spread(range(len(problems)), SCANNED_ROWS))


def _name(problem: Problem) -> str:
    return f"{_quote(problem.question)} in {problem.source}"


def _name_answers(problems: list[Problem]) -> str:
    distinct = dict.fromkeys(f"{_quote(str(problem.answer))} in {problem.source}" for problem in problems)
    return ", ".join(islice(distinct, 3))


def _quote(text: str) -> str:
    line = " ".join(text.split())
    return f'"{line}"' if len(line) <= _QUOTED_CHARACTERS else f'"{line[:_QUOTED_CHARACTERS]}..."'
