"""Finds prompts that give their answer away, and held-out problems that are also trained on."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

from megarl.config.schema import DataConfig
from megarl.core.records import Problem, prompt_text
from megarl.data.prompts import templated_prompt
from megarl.data.template import fill_template

_SHORTEST_SOLUTION = 20  # Without its spaces. Shorter text can occur in a question by chance.
_SHORTEST_INSTRUCTION = 5  # In words. Questions share fewer by chance, such as "What is the".
_SHORTEST_QUESTION = 5  # In words. With fewer, such as a number, the instruction is the question.
_WORD_OR_SPACE = re.compile(r"\S+|\s+")
_MATH_DELIMITERS = ("$", "\\(", "\\)", "\\[", "\\]")
_BEFORE_ANSWER = r"(?:\\boxed\{|####|\banswer(?: is)?:?|<answer>)[\s$*]*"
_AFTER_ANSWER = r"[ $*.]*(?:\}|</answer>|$)"


def comparable(text: str) -> str:
    """Normalize a text for comparison: lower its case, and remove whitespace and the delimiters of formulas."""
    for mark in _MATH_DELIMITERS:
        text = text.replace(mark, "")
    return "".join(text.split()).lower()


def find_leaked_solutions(problems: Sequence[Problem], prompts: Sequence[str]) -> list[Problem]:
    """Return the problems whose prompt holds their worked solution, or states their answer as the answer."""
    return [
        problem
        for problem, prompt in zip(problems, prompts, strict=True)
        if _holds_solution(problem, prompt) or _states_own_answer(problem, prompt, problems, prompts)
    ]


def shared_instructions(sample: Iterable[Problem]) -> set[tuple[str, str]]:
    """Return the (prefix, suffix) of instructions that a source puts around all its questions, for each that does."""
    questions: dict[str, set[str]] = {}
    for problem in sample:
        questions.setdefault(problem.source, set()).add(problem.question)
    instructions = set()
    for texts in questions.values():
        if len(texts) > 1:
            words = [_WORD_OR_SPACE.findall(text) for text in texts]
            opening = _common_start(words)
            ending = _common_start([each[::-1] for each in words])[::-1]
            instructions.add((_as_instruction(opening), _as_instruction(ending)))
    return instructions - {("", "")}


def find_train_overlap(
    held_out: Sequence[Problem],
    train: Iterable[Problem],
    config: DataConfig,
    instructions: Collection[tuple[str, str]] = (),
) -> list[Problem]:
    """Return the held-out problems that also occur in training, with or without the shared `instructions`."""
    numbers: dict[str, list[int]] = {}
    for number, problem in enumerate(held_out):
        for question in _questions(problem, config, instructions):
            numbers.setdefault(question, []).append(number)
    if not numbers:
        return []
    asked = (question for problem in train for question in _questions(problem, config, instructions))
    found = {number for question in asked for number in numbers.pop(question, [])}
    return [held_out[number] for number in sorted(found)]


def _common_start(texts: list[list[str]]) -> list[str]:
    return [words[0] for words in takewhile(lambda words: len(set(words)) == 1, zip(*texts, strict=False))]


def _as_instruction(words: Iterable[str]) -> str:
    text = "".join(words)
    return text if len(text.split()) >= _SHORTEST_INSTRUCTION else ""


def _holds_solution(problem: Problem, prompt: str) -> bool:
    solution = comparable(problem.solution or "")
    return len(solution) >= _SHORTEST_SOLUTION and solution in comparable(prompt)


def _states_own_answer(problem: Problem, prompt: str, problems: Sequence[Problem], prompts: Sequence[str]) -> bool:
    """Return whether the prompt states its answer more often than other prompts do, as their few-shot examples may."""
    if not isinstance(problem.answer, str) or problem.answer not in prompt:
        return False
    stated = re.compile(_BEFORE_ANSWER + re.escape(problem.answer) + _AFTER_ANSWER, re.IGNORECASE | re.MULTILINE)
    if not (count := len(stated.findall(prompt))):
        return False
    others = (
        text
        for other, text in zip(problems, prompts, strict=True)
        if other.source == problem.source and other.answer != problem.answer
    )
    return all(len(stated.findall(text)) < count for text in others)


def _questions(problem: Problem, config: DataConfig, instructions: Collection[tuple[str, str]]) -> set[str]:
    """Return the normalized forms of a problem's question: with the template, and without any instructions."""
    prompt = templated_prompt(problem, config)
    if not isinstance(prompt, str):
        prompt = prompt_text([message for message in prompt if message["role"] != "system"])
    questions = {comparable(prompt)}
    bare = (problem.extra_info or {}).get("question")  # verl's files keep the bare question here.
    if isinstance(bare, str) and bare in problem.question:
        questions.add(comparable(fill_template(config.template, bare, problem)))
    for opening, ending in instructions:
        if problem.question.startswith(opening) and problem.question.endswith(ending):
            bare = problem.question.removeprefix(opening).removesuffix(ending)
            if len(bare.split()) >= _SHORTEST_QUESTION and _has_one_turn(problem):
                questions.add(comparable(fill_template(config.template, bare, problem)))
    return questions


def _has_one_turn(problem: Problem) -> bool:
    return isinstance(problem.prompt, str) or sum(message["role"] == "user" for message in problem.prompt) == 1
