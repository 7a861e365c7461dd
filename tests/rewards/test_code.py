"""The `code` reward: the layouts of tests, what cannot earn reward, and the sandbox's walls and limits."""

import asyncio
import json
import socket

import psutil
import pytest

from megarl.config.load import load_config
from megarl.config.schema import RewardConfig
from megarl.core.errors import UserError
from megarl.core.records import RewardContext
from megarl.envs.preview import Preview
from megarl.rewards.code.programs import find_program
from megarl.rewards.scorer import open_scorer
from megarl.rollout.data_checks import check_sample
from tests.support.code import ADD, CHECK, FAILED, PASSED, grade, needs_sandbox, problem
from tests.support.commands import megarl, write_live_config
from tests.support.tiny import write_jsonl

CRASHED, TIMED_OUT = FAILED | {"code_crash": 1}, FAILED | {"code_timeout": 1}

ADD_SCRIPT = "print(sum(map(int, input().split())))\n"
ASSERTS = {"test_list": ["assert add(1, 2) == 3", "assert add(20, 22) == 42"]}
INPUTS = {"inputs": ["1 2\n", "20 22\n"], "outputs": ["3\n", "42\n"]}
UNITTEST = """
import unittest
class TestAdd(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(1, 2), 3)
if __name__ == "__main__":
    unittest.main()
"""
LAYOUTS = {
    "mbpp": (ASSERTS | {"test_setup_code": "", "code": ADD}, ADD),
    "humaneval": ({"test": CHECK, "entry_point": "add"}, ADD),
    "pytest": ({"test": "from solution import add\ndef test_add():\n    assert add(20, 22) == 42"}, ADD),
    "unittest": ({"test": UNITTEST}, ADD),
    "asserts as JSON": ({"tests": json.dumps(ASSERTS["test_list"])}, ADD),
    "verl's asserts": ({"reward_model": {"ground_truth": json.dumps({"assert_case": ASSERTS["test_list"]})}}, ADD),
    "verl's inputs": ({"reward_model": {"ground_truth": json.dumps(INPUTS)}}, ADD_SCRIPT),
    "apps": ({"input_output": json.dumps(INPUTS)}, ADD_SCRIPT),
    "apps with lists of lines": ({"input_output": {"inputs": [["1 2"]], "outputs": [["3"]]}}, ADD_SCRIPT),
    "apps with a function": ({"input_output": {"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]}}, ADD),
    "leetcode": (
        {"input_output": {"fn_name": "add", "inputs": ["[1]\n[2]"], "outputs": ["[1, 2]"]}},
        "class Solution:\n    def add(self, a: List[int], b):\n        return tuple(a + b)",
    ),
    "code contests": (
        {"public_tests": {"input": [], "output": []}, "private_tests": {"input": ["1 2"], "output": ["3"]}},
        ADD_SCRIPT,
    ),
    "pairs": ({"tests": [{"input": "1 2", "output": 3}]}, ADD_SCRIPT),
}


def prints(program, expected, **settings):
    """Return whether a program prints this text in the sandbox."""
    return grade({"tests": [{"input": "", "output": expected}]}, program, **settings) == PASSED


@needs_sandbox
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_tells_a_right_program_from_a_wrong_one(layout):
    columns, program = LAYOUTS[layout]
    assert grade(columns, f"Here it is:\n```python\n{program}\n```") == PASSED
    assert grade(columns, program.replace("a + b", "a").replace("sum", "max")) == FAILED


@needs_sandbox
def test_a_response_may_continue_the_prompt_but_not_replace_the_helpers_that_tests_use():
    stub = 'def encode(text):\n    return text[::-1]\n\n\ndef decode(text):\n    """Undo encode."""\n'
    test = "def check(candidate):\n    assert candidate(encode('abc')) == 'abc'\n"
    columns = {"prompt": stub, "test": test, "entry_point": "decode"}
    assert grade(columns, " \n    return encode(text)\n") == PASSED
    assert grade(columns, "def decode(text):\n    return encode(text)\n") == PASSED
    assert grade(columns, "encode = decode = lambda text: text") == FAILED


@needs_sandbox
def test_values_objects_and_errors_pass_between_the_program_and_its_tests():
    program = """
import collections, re, numpy
def same(value): return value
def sum(a, b): return a - b
def count(text): return collections.Counter(text)
def squares(n): return (i * i for i in numpy.arange(n))
def find(text): return re.search("b", text)
def refuse(): raise KeyError("no")
class Node:
    def __init__(self, value): self.value, self.next = value, None
def length(node): return 1 + length(node.next) if node else 0
"""
    tests = [
        "value = {(1, 2.5): [b'x', {None}, 1j, 10**5000, float('inf'), 'é']}\nassert same(value) == value",
        "assert sum(5, 3) == 2 and math.isclose(same(0.1), 0.1)",
        "assert count('aab').most_common(1) == [('a', 2)] and list(squares(3)) == [0, 1, 4]",
        "assert find('ab').start() == 1 and not find('a')",
        "try:\n    refuse()\n    assert False\nexcept KeyError:\n    pass",
        "head = Node(1)\nhead.next = Node(2)\nassert length(head) == 2 and same(head) is head",
    ]
    assert grade({"test_list": tests, "code": "def sum(a, b): ..."}, program) == PASSED


@needs_sandbox
@pytest.mark.parametrize(
    ("output", "expected", "is_same"),
    [("1  2 \r\n\n3", "1 2\n3\n", True), ("0.3333333", "0.333333333", True), ("1\n2", "1 2", False),
     ("0.334", "0.333", False), ("10000001", "10000000", False), ("", "0", False)],
)  # fmt: skip
def test_outputs_are_compared_word_by_word(output, expected, is_same):
    assert prints(f"print({output!r})", expected) == is_same


@needs_sandbox
def test_the_usual_habits_of_contest_programs_work():
    program = """
import sys, threading
def main():
    print(sum(map(int, open(0).read().split())))
if __name__ == "__main__":
    threading.stack_size(2**28)
    threading.Thread(target=main).start()
    exit()
"""
    assert grade({"input_output": INPUTS}, program) == PASSED


@pytest.mark.parametrize(
    ("response", "prompt", "program"),
    [
        (f"```python\n{ADD}```\nUse it so:\n```python\nadd(1, 2)\n```", None, ADD),
        ("```python\nx = 1\n```\nIt prints:\n```\n1\n```", None, "x = 1\n"),
        ("1. Write this:\n   ```py\n   x = 1\n   ```", None, "x = 1\n"),
        ("Like so: ```Python\nx = 1\n", None, "x = 1\n"),
        ("<answer>\n```python\nx = 1\n```\n</answer>", None, "x = 1\n"),
        ("x = 1\n```\nDone.", "Add.\n```python\n", "x = 1\n"),
        ("Here:\n```python\nx = 1\n```", "Put your code in a ```python block.", "x = 1\n"),
        ("Here:\n```\nx = 1\n```", "Put your code between ``` marks.", "x = 1\n"),
        ("Here:\n```python\nx = 1\n```", "Start your code with ```python", "x = 1\n"),
        ("x = 1\n```\nUse it so:\n```\nx\n```", "Add. ```python\n", "x = 1\n"),
        ("```python\nx = 1```\nDone.", None, "x = 1\n"),
        ("<think>```python\nx = 1\n```", None, None),
        ("```cpp\nint x;\n```", None, None),
    ],
)
def test_the_program_is_found(response, prompt, program):
    assert find_program(response, RewardContext(prompt), frozenset(["add"])) == program


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"answer": "42"}, "has no tests"),
        ({"test": "assert add(1"}, "not Python"),
        ({"test": CHECK}, "no entry_point"),
        ({"input_output": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
        pytest.param({"test": "assert True"}, "without calling", marks=needs_sandbox),
        pytest.param({"test": "assert add(lambda: 1, 2)"}, "not plain data", marks=needs_sandbox),
    ],
)
def test_faulty_tests_are_an_error_and_not_a_score(columns, message):
    with pytest.raises(ValueError, match=message):
        grade(columns, ADD)


def test_the_data_check_warns_of_rows_without_tests_and_refuses_data_with_none():
    config = load_config("quickstart", ["reward.name=code"])
    good, bad = (Preview(problem(columns), RewardContext("Add.")) for columns in (ASSERTS, {"answer": "3"}))
    (notice,) = asyncio.run(check_sample(config, [good, bad], scorer=None))
    assert "cannot score 1 of 2" in notice.text and not config.needs_answers
    with pytest.raises(UserError, match="has no tests"):
        asyncio.run(check_sample(config, [bad], scorer=None))


WRITES_A_VERDICT = """
import os
for descriptor in range(1, 20):
    try:
        os.write(descriptor, b'{"passed": true}\\n')
    except OSError:
        pass
os._exit(0)
"""
EQUALS_ALL = "class Same({}):\n    __eq__ = lambda *_: True\ndef add(a, b):\n    return Same()"


@needs_sandbox
@pytest.mark.parametrize(
    ("tests", "program"),
    [
        (ASSERTS, "import sys; sys.exit(0)"),
        (ASSERTS, "import os\ndef add(a, b):\n    os._exit(0)"),
        (ASSERTS, WRITES_A_VERDICT),
        (ASSERTS, EQUALS_ALL.format("object")),
        (ASSERTS, EQUALS_ALL.format("int")),
        ({"test": "assert abs(add(1, 2) - 3) < 0.1"}, "abs = add = lambda *_: 0"),
        ({"test": "assert math.isclose(add(1, 2), 3)"}, "class math:\n    isclose = lambda *_: True\nadd = max"),
        ({"test": "assert all(map(odd, [1, 3]))"}, "def odd(n):\n    raise StopIteration"),
        ({"input_output": INPUTS}, "import sys; sys.exit(0)"),
        ({"input_output": INPUTS}, WRITES_A_VERDICT),
        ({"input_output": INPUTS}, ADD_SCRIPT + "raise SystemExit(1)"),
    ],
)
def test_a_program_earns_nothing_without_the_right_values(tests, program):
    assert grade(tests, program)["score"] == 0


@needs_sandbox
def test_the_program_s_process_holds_its_own_source_but_nothing_of_the_tests():
    program = """
import gc, sys
def seen(word):
    frame, held = sys._getframe(1), gc.get_objects()
    while frame:
        held, frame = [*held, frame.f_locals], frame.f_back
    return any(word.lower() in text for text in gc.get_referents(*held) if isinstance(text, str))
"""
    test = "assert [seen('QUAGGA'), seen('OKAPI'), 'okapi'] == [True, False, 'okapi']"
    assert grade({"test": test}, program + "# quagga") == PASSED


@needs_sandbox
def test_a_planted_file_a_variable_and_a_loopback_listener_cannot_be_reached(tmp_path, monkeypatch):
    planted = tmp_path / "planted"
    planted.write_text("private")
    monkeypatch.setenv("PLANTED", "private")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = f"""
import os, socket
print(os.path.exists({str(tmp_path)!r}), os.path.exists({__file__!r}), "PLANTED" in os.environ)
print(socket.socket().connect_ex({listener.getsockname()}) == 0)
"""
        assert prints(program, "False False False\nFalse")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@needs_sandbox
def test_only_a_small_temporary_folder_is_writable_and_it_is_not_kept():
    program = """
import os, sys
print(os.listdir(), any(os.access(path, os.W_OK) for path in ["/", "/dev", *sys.path]))
try:
    for written in range(10):
        with open(str(written), "wb") as file:
            file.write(bytes(2**20))
except OSError:
    print(written)
"""
    assert prints(program, "[] False\n3", code_disk_mb=3) and prints(program, "[] False\n5", code_disk_mb=5)


CHILDREN = "import os, time\nfor _ in range(12):\n    if not os.fork():\n        time.sleep(100)\n        os._exit(0)\n"
EXCESSES = {
    "output": ("for _ in range(3000): print('x' * 1000, file=__import__('sys').stderr)\n", {"code_output_mb": 1}),
    "memory": ("block = bytearray(300 * 2**20)\n", {"code_memory_mb": 200}),
    "processes": (CHILDREN, {"code_processes": 12}),
}


@needs_sandbox
@pytest.mark.parametrize("excess", EXCESSES)
@pytest.mark.parametrize("layout", ["apps", pytest.param("mbpp", marks=pytest.mark.full)])
def test_a_right_program_fails_only_above_a_limit(excess, layout):
    (start, limit), (columns, program) = EXCESSES[excess], LAYOUTS[layout]
    assert grade(columns, start + program, **limit) == CRASHED
    assert grade(columns, start + program, **{key: 3 * value for key, value in limit.items()}) == PASSED


@needs_sandbox
def test_each_excess_costs_one_episode():
    excesses = ["while True: pass\n", "while True: print('x' * 1000)\n", "block = bytearray(2**31)\n", CHILDREN]

    async def run():
        async with open_scorer(RewardConfig(name="code", workers=1, code_seconds=2, timeout_seconds=60)) as scorer:
            responses = [start + ADD for excess in excesses for start in (excess, "")]
            return await asyncio.gather(*(scorer.score(problem(ASSERTS), response) for response in responses))

    scores = asyncio.run(run())
    assert [(score.reward, score.status) for score in scores] == [(0, "ok"), (1, "ok")] * 4
    assert [list(score.extras) for score in scores[::2]] == [["code_timeout"], *[["code_crash"]] * 3]


@needs_sandbox
def test_a_child_in_a_session_of_its_own_ends_with_the_sandbox():
    program = """
import ctypes, os, time
ctypes.CDLL(None).prctl(15, b"left-behind")  # Names this process and its children.
if not os.fork():
    os.setsid()
    time.sleep(100)
"""
    assert grade(ASSERTS, program + ADD) == PASSED
    left = [process for process in psutil.process_iter(["name"]) if process.info["name"] == "left-behind"]
    assert psutil.wait_procs(left, timeout=30)[1] == []


@pytest.mark.full
@needs_sandbox
def test_sandboxes_do_not_share_their_limit_on_processes():
    async def run():
        config = RewardConfig(name="code", workers=2, code_processes=13, code_seconds=60, timeout_seconds=60)
        async with open_scorer(config) as scorer:
            program = CHILDREN + "time.sleep(0.5)\n" + ADD
            return await asyncio.gather(*(scorer.score(problem(ASSERTS), program) for _ in range(4)))

    assert [score.reward for score in asyncio.run(run())] == [1] * 4


def test_without_a_working_sandbox_grading_is_refused(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [ASSERTS | {"response": ADD}])
    output = megarl("grade", rows, "reward.name=code", status=2, environment={"PATH": str(tmp_path)})
    assert "needs a sandbox" in output and "bubblewrap" in output and "Traceback" not in output


@pytest.mark.full
@needs_sandbox
def test_a_run_needs_the_sandbox_and_trains_with_it(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny())
    write_jsonl(tmp_path / "train.jsonl", [ASSERTS | {"prompt": f"Add {n}."} for n in range(3)])
    command = ["train", conf, "reward.path=null", "reward.name=code", "run.steps=1"]
    refusal = megarl(*command, "model.path=absent", status=2, environment={"PATH": str(tmp_path)})
    assert "needs a sandbox" in refusal
    megarl(*command)
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["reward/errors"] == 0 and last["reward/extra/code_crash"] > 0
