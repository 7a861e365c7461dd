"""The `code` reward on tests as published data sets write them: right programs pass, and wrong ones fail."""

import pytest

from megarl.rewards.code.grading import check_tests
from tests.support.code import ADD, CHECK, FAILED, PASSED, grade, needs_sandbox, problem

EASY, HARD = "assert add(0, 0) == 0", "assert add(1, 2) == 3"
TEST_CASE = "import unittest\nclass {}(unittest.TestCase):\n    def test_add(self):\n        " + HARD + "\n"
STUB = 'def negate(a):\n    return -a\n\n\ndef add(a: Number, b):\n    """Add them."""\n'
SUBTRACT = ADD.replace("+", "-")
SORT = "def order(rows):\n    for row in rows:\n        row.sort({})\n"
BOX = "class Box:\n    pass\nclass Shelf:\n    pass\ndef make():\n    return {}()"
GCD = "from math import *\nclass Solution:\n    def gcd(self, numbers):\n        return {}(*numbers)"
DAYS = "import datetime\ndef after(day):\n    return day + datetime.timedelta({})"
LEETCODE = "class Solution:\n    def top(self, a):\n        return heapq.{}(1, deque(a))[0] ** pow(3, 1, 2)"

# Each has a row's columns, a right response and a wrong one.
SUITES = {
    "unittest.main without a guard": ({"test": TEST_CASE.format("TestAdd") + "unittest.main()"}, ADD, SUBTRACT),
    "a unittest class of any name": ({"test": TEST_CASE.format("AddTests") + EASY}, ADD, SUBTRACT),
    "a unittest runner whose result is dropped": (
        {"test": TEST_CASE.format("TestAdd") + "unittest.TextTestRunner().run(TestAdd('test_add'))"},
        ADD,
        SUBTRACT,
    ),
    "asserts under a guard": ({"test": f"{EASY}\nif __name__ == '__main__':\n    {HARD}"}, ADD, SUBTRACT),
    "a class with setup_method": (
        {"test": "class TestAdd:\n    def setup_method(self, method):\n        self.a = 1\n"
                 "    def test_add(self):\n        assert add(self.a, 2) == 3"},
        ADD,
        SUBTRACT,
    ),
    "an unused import of pytest": ({"test": f"import pytest\ndef test_add():\n    {HARD}"}, ADD, SUBTRACT),
    "an exit with pytest's status": (
        {"test": f"import pytest\nimport sys\ndef test_add():\n    {HARD}\nsys.exit(pytest.main([__file__]))"},
        ADD,
        SUBTRACT,
    ),
    "an imported function and an example of its use": (
        {"test": f"from solution import add\ndef test_add():\n    {HARD}"},
        f"```python\n{ADD}```\nUse it so:\n```python\nprint(add(1, 2))\n```",
        SUBTRACT,
    ),
    "a stub within a request": (
        {
            "prompt": [{"role": "user", "content": f"Complete this:\n```python\n{STUB}```"}],
            "test": "def check(candidate):\n    assert candidate(1, negate(2)) == -1",
            "entry_point": "add",
        },
        ADD,
        "negate = lambda a: a\n" + SUBTRACT,
    ),
    "a stub and a response that starts with a space": (
        {"prompt": STUB, "test": CHECK, "entry_point": "add"}, f" {ADD}", f" {SUBTRACT}",
    ),
    "a change in place": (
        {"test": "rows = [[2, 1]]\nfirst = rows[0]\norder(rows)\nassert rows == [[1, 2]] and first == [1, 2]"},
        SORT.format(""),
        SORT.format("reverse=True"),
    ),
    "an argument that gives the expected value": (
        {"test": "a = [2, 1]\nassert order(a) == sorted(a)"},
        "order = sorted",
        "def order(a):\n    a.clear()\n    return a",
    ),
    "isinstance": ({"test": "assert isinstance(make(), Box)"}, BOX.format("Box"), BOX.format("Shelf")),
    "dates": (
        {"test": "from datetime import date\nassert after(date(2024, 2, 28)) == date(2024, 2, 29)"},
        DAYS.format(1),
        DAYS.format(2),
    ),
    "arrays": (
        {"test": "import numpy as np\nassert twice(np.eye(2, dtype=int)).tolist() == [[2, 0], [0, 2]]"},
        "def twice(a):\n    return a * 2",
        "def twice(a):\n    return a * 3",
    ),
    "a method with the name of an imported function": (
        {"input_output": {"fn_name": "gcd", "inputs": [[[4, 6]]], "outputs": [2]}},
        GCD.format("gcd"),
        GCD.format("lcm"),
    ),
    "LeetCode's imports": (
        {"input_output": {"fn_name": "top", "inputs": [[[4, 6]]], "outputs": [6]}},
        LEETCODE.format("nlargest"),
        LEETCODE.format("nsmallest"),
    ),
    "a list of one that is not a wrapper": (
        {"input_output": {"fn_name": "upto", "inputs": [[1], [2]], "outputs": [[0], [0, 1]]}},
        "upto = lambda n: list(range(n))",
        "upto = lambda n: [0, 1] if n > 1 else 0",
    ),
    "pairs with an entry_point": ({"entry_point": "add", "tests": [{"input": [1, 2], "output": 3}]}, ADD, SUBTRACT),
    "LiveCodeBench's func_name": (
        {"tests": [{"input": "1\n2", "output": "3", "testtype": "functional"}], "metadata": {"func_name": "add"}},
        ADD,
        SUBTRACT,
    ),
}  # fmt: skip


@needs_sandbox
@pytest.mark.parametrize("suite", SUITES)
def test_the_right_program_passes_and_the_wrong_one_fails(suite):
    columns, right, wrong = SUITES[suite]
    assert (grade(columns, right), grade(columns, wrong)) == (PASSED, FAILED)


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("import pytest\nassert add(1, 2) == pytest.approx(3)", "import pytest"),
        (f"from your_module import add\n{HARD}", "import your_module"),
        (["add(1, 2) == 3"], "assert nothing"),
        ("print(add(1, 2))", "assert nothing"),
    ],
)
def test_tests_that_would_give_every_program_the_same_score_are_refused_before_a_run(tests, message):
    with pytest.raises(ValueError, match=message):
        check_tests(problem({"tests": tests}))
