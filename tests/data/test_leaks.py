"""Prompts that give their answer away, and held-out problems that are also trained on."""

import pytest

from megarl.config.schema import Config, DataConfig
from megarl.core.records import Problem
from megarl.data.leaks import find_leaked_solutions, find_train_overlap
from megarl.rollout.data_checks import check_overlap

WORKING = "Two apples and three more apples make five."


def leaked(*rows):
    problems = [Problem(prompt, answer, "set", solution=WORKING) for prompt, answer in rows]
    return [problem.answer for problem in find_leaked_solutions(problems, [prompt for prompt, _ in rows])]


@pytest.mark.parametrize(
    "ending",
    [WORKING.upper(), "So $\\boxed{5}$.", "\n#### 5", "The answer is 5.", "**Answer:** 5\n", "<answer>5</answer>"],
)
def test_a_prompt_that_holds_its_solution_is_found(ending):
    assert leaked((f"2 + 3? {ending}", "5"), ("2 + 2?", "4")) == ["5"]


@pytest.mark.parametrize("ending", ["", "Is it 5 or 6?", "Ann's answer is 5 too high.", "\\boxed{55}", "#### 5.5"])
def test_a_number_that_equals_the_answer_is_no_solution(ending):
    assert leaked((f"5 + 0? {ending}", "5"), ("2 + 2?", "4")) == []


def test_examples_that_all_prompts_share_are_no_solution():
    shots = "Q: one?\nAnswer: A\nQ: two?\nAnswer: B\n"
    assert leaked((f"{shots}Q: three?", "A"), (f"{shots}Q: four?", "B")) == []
    assert leaked((f"{shots}Q: three?\nAnswer: A", "A"), (f"{shots}Q: four?", "B")) == ["A"]


def test_copies_of_a_problem_are_found_across_spacing_systems_and_verls_instructions():
    def chat(system, text):
        return [{"role": "system", "content": system}, {"role": "user", "content": text}]

    train = [
        Problem(chat("Be brief.", "What is $1 + 1$?"), "2", "train"),
        Problem(chat("", "What is 2+2? End with ####."), "4", "train", {"question": "What is 2+2?"}),
    ]
    held_out = [Problem(text, "", "test") for text in ("what is \\(1+1\\)?", "What is 1+11?", "What is 2+2?")]
    assert find_train_overlap(held_out, train, DataConfig()) == [held_out[0], held_out[2]]


@pytest.mark.parametrize("held_out_form", ["{}", "{} Put the final answer in a box."])
@pytest.mark.parametrize(
    "form", ["{} Let's think step by step.", "Solve this problem with care.\n\n{}\n\nEnd with an `Answer:` line."]
)
def test_copies_of_a_problem_are_found_inside_a_sources_instructions(form, held_out_form):
    copied = "Find the least prime above 90."
    train = [Problem(form.format(text), "", "train") for text in (copied, "How many edges has a cube?")]
    held_out = [Problem(held_out_form.format(text), "", "test") for text in ("Name the third prime above 9.", copied)]
    (notice,) = check_overlap(Config(), train, held_out)
    assert notice.text.startswith('1 of 2 held-out problems are also trained on, such as "Find the least')


def test_two_tasks_on_the_same_numbers_are_no_copies():
    def task(name):
        return [Problem(f"Find the {name} of the number {number}", "", name) for number in (16, 25)]

    assert check_overlap(Config(), task("square"), task("root")) == []


def test_the_same_question_about_other_choices_is_another_problem():
    def asked(*choices):
        return Problem("Which is true?", "A", "set", {"choices": list(choices)})

    config = DataConfig(template="{prompt}\n{choices}")
    assert find_train_overlap([asked("a", "b"), asked("c", "d")], [asked("c", "d")], config) == [asked("c", "d")]
