"""Reward files in the forms that users of verl and TRL write."""

import io
from dataclasses import fields, replace

import numpy as np
import pytest

from megarl.core.errors import UserError
from megarl.core.records import Problem, ReasoningMarkers, RewardContext, Score
from megarl.rewards.files import load_reward_file
from megarl.rewards.processes.messages import decode_request, encode_request, receive
from megarl.rewards.results import as_score
from tests.support.rewards import PROBLEM, score_all

EXTRA_INFO = {"level": 3, "num_turns": 1}


RIGHT, WRONG, TIMEOUT = Score(1, correct=True), Score(0), Score(0, status="timeout")


pytestmark = pytest.mark.usefixtures("own_imports")


@pytest.fixture
def call(write):
    """Call a file's function in this process, and return what it returns."""

    def call_file(source, problem=PROBLEM, context=None, **kwargs):
        reward = load_reward_file("reward.path", write(source), "reward_func", kwargs)
        return reward(problem, "It is 4.", context or RewardContext())

    return call_file


@pytest.fixture
def received(call):
    """Return the arguments that a TRL function with these parameters gets."""

    def arguments(parameters, *row, **kwargs):
        source = f"def reward_func({parameters}): return [locals()]"
        return call(source, *row, **kwargs).reward

    return arguments


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("data_source, solution_str, ground_truth, extra_info", ["sums", "It is 4.", "4", EXTRA_INFO]),
        ("*, extra_info, ground_truth, solution_str", [EXTRA_INFO, "4", "It is 4."]),
        ("ground_truth, solution_str", ["4", "It is 4."]),
        ("solution_str, method='strict'", ["It is 4.", "strict"]),
        ("solution_str, ground_truth, method='strict', score=1.0", ["It is 4.", "4", "strict", 1.0]),
        ("solution_str, ground_truth, /", ["It is 4.", "4"]),
        ("extra_info", [EXTRA_INFO]),
        ("a, b", ["It is 4.", "4"]),
        ("output, expected_output", ["It is 4.", "4"]),
        ("completion, test_cases, continuous=False", ["It is 4.", "4", False]),
        ("solution_str, answer", ["It is 4.", "4"]),
        ("predict_str, ground_truth=None, extra_info=None", ["It is 4.", "4", EXTRA_INFO]),
        ("data_source, response, answer, extra_info", ["sums", "It is 4.", "4", EXTRA_INFO]),
        ("response, answer, **rest", ["It is 4.", "4", {"data_source": "sums", "extra_info": EXTRA_INFO}]),
        ("solution_str=None, completions=None", ["It is 4.", None]),
        (
            "*args, **rest",
            [(), {"data_source": "sums", "solution_str": "It is 4.", "ground_truth": "4", "extra_info": EXTRA_INFO}],
        ),
    ],
)
def test_a_function_gets_the_arguments_that_it_names(parameters, expected, call):
    assert call(f"def compute_score({parameters}): return list(locals().values())") == expected


@pytest.mark.parametrize("parameter", ["prompts=None", "completions=None"])
def test_a_function_that_can_take_verls_keywords_gets_them(parameter, call):
    assert call(f"def reward_func({parameter}, **rest): return rest['solution_str']") == "It is 4."


def test_kwargs_fill_further_parameters(call):
    source = "def reward_func(response, answer, scale, bonus=0): return response, answer, scale, bonus"
    assert call(source, scale=2, bonus=3) == ("It is 4.", "4", 2, 3)


@pytest.mark.parametrize(
    ("parameters", "kwargs", "cause"),
    [
        ("", {}, "no argument would get the response"),
        ("text='', ground_truth=''", {}, "no argument would get the response"),
        ("text", {}, "not clear what `text` is"),
        ("data_source, text", {}, "not clear what `text` is"),
        ("prompt, completion", {}, "`prompt` stands where solution_str would go"),
        ("prompts, outputs", {}, "`prompts` stands where solution_str would go"),
        ("answer, response", {}, "`response` stands where ground_truth would go"),
        ("gold_answer, answer", {}, "`gold_answer` stands where solution_str would go"),
        ("y_true, y_pred", {}, "`y_true` stands where solution_str would go"),
        ("reference, output", {}, "`reference` stands where solution_str would go"),
        ("ground_truth, text", {}, "`ground_truth` stands where solution_str would go"),
        ("text, strict=True", {}, "`strict` stands where ground_truth would go"),
        ("solution_str, extra_info, scale", {}, "`extra_info` stands where ground_truth would go"),
        ("solution_str, ground_truth, scale", {}, "`scale` has no value"),
        ("data_sources, solution_strs, ground_truths, extra_infos", {}, "`data_sources` stands where"),
        ("solution_str, ground_truth", {"scale": 1}, "unexpected keyword argument 'scale'"),
        ("solution_str, ground_truth, **rest", {"ground_truth": 1}, "ground_truth"),
        ("completions, trainer_state, **rest", {}, "only TRL's own trainer has `trainer_state`"),
    ],
)
def test_a_signature_that_fits_no_form_is_refused_with_the_forms(parameters, kwargs, cause, call):
    with pytest.raises(UserError, match=f"as in verl; or two arguments.* as in TRL.*{cause}"):
        call(f"def reward_func({parameters}): return 1", **kwargs)


@pytest.mark.parametrize(("stored", "given"), [(None, {"num_turns": 3}), ({"num_turns": 7}, {"num_turns": 7})])
def test_extra_info_is_a_dict_with_the_number_of_turns(stored, given, call):
    problem, context = replace(PROBLEM, extra_info=stored), RewardContext(num_turns=3)
    assert call("def reward_func(extra_info): return extra_info", problem, context) == given


def test_a_request_reaches_the_reward_process_whole():
    context = RewardContext("Q: 2 + 2?", ReasoningMarkers("[", "]", True), 3, np.array([5, 2**20]))
    assert all(getattr(context, field.name) is not field.default for field in fields(context))
    *request, arrived = decode_request(receive(io.BytesIO(encode_request(7, PROBLEM, "4", context))))
    assert request == [7, PROBLEM, "4"] and arrived.response_ids.tolist() == [5, 2**20]
    assert replace(arrived, response_ids=None) == replace(context, response_ids=None)


def test_a_reward_that_changes_its_row_affects_no_other_episode(write):
    path = write("""
        def reward_func(extra_info, ground_truth):
            return extra_info["tests"].pop() + extra_info.pop("num_turns") + ground_truth.pop()
    """)
    problem = Problem("q", [100], "s", {"tests": [1, 2]})
    scores = score_all(path, "abc", problem=problem, context=RewardContext(num_turns=30))
    assert [score.reward for score in scores] == [132] * 3
    assert problem == Problem("q", [100], "s", {"tests": [1, 2]})


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (True, RIGHT),
        (np.float32(0.5), Score(0.5)),
        ((True, "details"), RIGHT),
        ({"score": 0.9, "acc": True, "pred": "4"}, Score(0.9, correct=True, extras={"acc": 1})),
        ({"score": 1.1, "acc": np.False_}, Score(1.1, extras={"acc": 0})),
        ({"score": 1.5, "acc": 0.5}, Score(1.5, extras={"acc": 0.5})),
        ({"score": 1, "acc": None}, RIGHT),
        ({"score": 1, "acc": 1, "correct": False}, Score(1, extras={"acc": 1})),
        ({"score": 1, "correct": None}, Score(1)),  # As `match and match[1] == answer` gives.
        ({"score": 1, "correct": ""}, Score(1)),
        ({"score": 0.5, "correct": "4"}, Score(0.5, correct=True)),  # As `guess == answer and guess` gives.
        ({"score": 0, "acc": "False"}, WRONG),
        ({"score": 1, "acc": "3/3"}, RIGHT),
        ({"score": 1, "acc": [1, 0]}, RIGHT),
        ({"score": 1, "acc": np.array([1, 0])}, RIGHT),
        ({"score": 0.5, "acc": 50}, Score(0.5, extras={"acc": 50})),
    ],
)
def test_what_a_reward_may_return(returned, expected):
    assert as_score(returned, correct_at=1) == expected


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        ({"reward": 1}, r"no `score`, only \['reward'\]"),
        ({"score": 1, "correct": "False"}, "not the text 'False'"),
        ({"score": 1, "correct": "yes"}, "not the text 'yes'"),
        (None, "the reward is None"),
        (float("inf"), "the reward is inf"),
    ],
)
def test_what_fails_its_episode(returned, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        as_score(returned, correct_at=1)


def test_a_reward_may_replace_its_output_streams(write):
    path = write("""
        import io, sys

        sys.stderr = io.TextIOWrapper(sys.stderr.buffer, encoding="utf-8")

        def reward_func(solution_str):
            sys.stdout = captured = io.StringIO()
            print(solution_str)
            sys.stdout = sys.__stdout__
            print("scored", flush=True), print("scored", file=sys.stderr, flush=True)
            return float(captured.getvalue())
    """)
    assert score_all(path, "10") == [RIGHT, WRONG]


def test_trl_gets_lists_with_each_column_as_the_file_has_it(received):
    context = RewardContext(prompt="Q: 2 + 2?", response_ids=np.array([5, 6]))
    got = received("prompts, completions, completion_ids, answer, scale, **columns", PROBLEM, context, scale=2)
    columns = got.pop("columns")
    assert got == {
        "prompts": ["Q: 2 + 2?"],
        "completions": ["It is 4."],
        "completion_ids": [[5, 6]],
        "answer": [4],
        "scale": 2,
    }
    assert (columns["level"], columns["data_source"], columns["ground_truth"]) == ([3], ["sums"], ["4"])


def test_trl_may_leave_the_completions_among_its_keywords(received):
    assert received("prompts, **rest")["rest"]["completions"] == ["It is 4."]


def test_trl_gets_messages_where_the_prompt_is_a_chat(received):
    chat = [{"role": "user", "content": "2 + 2?"}]
    assert received("prompts, completions", PROBLEM, RewardContext(prompt=chat)) == {
        "prompts": [chat],
        "completions": [[{"role": "assistant", "content": "It is 4."}]],
    }


@pytest.mark.parametrize(
    ("changes", "column", "expected"),
    [
        ({"answer_field": "solution", "raw_answer": "So \\boxed{4}."}, "solution", "So \\boxed{4}."),
        ({"solution": "Add them."}, "solution", "Add them."),
        ({"answer": "-0.5", "raw_answer": None}, "answer", "-0.5"),
        ({"extra_info": {"tests": None}}, "tests", None),
        (
            {"answer_field": "reward_model.ground_truth", "extra_info": {"reward_model": {"style": "rule"}}},
            "reward_model",
            {"style": "rule", "ground_truth": 4},
        ),
    ],
)
def test_trl_columns(changes, column, expected, received):
    assert received(f"completions, {column}", replace(PROBLEM, **changes))[column] == [expected]


def test_a_column_that_the_row_lacks_is_named(received):
    with pytest.raises(LookupError, match=r"needs `solution`, and this row has only .*level.*answer"):
        received("completions, solution, **rest")


@pytest.mark.parametrize("prefix", ["", "async "])
def test_trl_results(prefix, write):
    path = write(f"""
        import numpy

        {prefix}def reward_func(completions, log_metric, log_extra, **columns):
            log_metric("format", 0.5), log_extra("length", [7]), log_extra("guess", ["four"])
            results = {{"list": [1], "array": numpy.array([0.25]), "none": [None], "bare": 1.0, "two": [1, 1]}}
            return results[completions[0]]
    """)
    scores, logged = score_all(path, ["list", "array", "none", "bare", "two"]), {"format": 0.5, "length": 7}
    assert scores[:2] == [Score(1, correct=True, extras=logged), Score(0.25, extras=logged)]
    assert [(score.reward, score.error) for score in scores[2:]] == [
        (None, "ValueError: the reward is None"),
        (None, "TypeError: a TRL reward returns a list with a number for each completion, not 1.0"),
        (None, "ValueError: the reward returned 2 numbers for one completion"),
    ]
