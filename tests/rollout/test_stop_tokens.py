"""Which tokens and strings end a response."""

import pytest

from megarl import UserError
from tests.rollout.cases import END_OF_TEXT, IM_END, NEXT_QUESTION, RIGHT_ANSWER, first_episode, open_job, warnings_of
from tests.support.tiny import write_jsonl


def test_a_chat_ends_at_its_templates_end_of_turn(case):
    episode = first_episode(case("end-of-turn"))
    assert episode.rows[0].output_ids.tolist() == [RIGHT_ANSWER, IM_END] and not episode.rows[0].truncated
    assert episode.score.correct and episode.text == "It is \\boxed{4}."


def test_a_stop_string_ends_the_scored_text_even_within_a_token(case):
    stop = ["rollout.end_of_turn=null", "rollout.stop=[Next question]", "reward.name=f1"]
    episode = first_episode(case("end-of-turn"), *stop)
    assert episode.rows[0].output_ids.tolist() == [RIGHT_ANSWER, IM_END, NEXT_QUESTION]
    assert episode.text == "It is \\boxed{4}. Next question" and not episode.rows[0].truncated


@pytest.mark.parametrize(
    ("overrides", "prompt", "stop_ids"),
    [
        ([], "Two?", (END_OF_TEXT, IM_END)),
        (["data.chat=false"], "Two?", (END_OF_TEXT,)),
        (["data.chat=false"], [{"role": "user", "content": "Two?"}], (END_OF_TEXT, IM_END)),
        (["data.chat=false"], "<|im_start|>user\nTwo?<|im_end|>\n<|im_start|>assistant\n", (END_OF_TEXT, IM_END)),
        (["data.chat=false", "rollout.end_of_turn=<|eot_id|>"], "Two?", (END_OF_TEXT, 6)),
        (["rollout.end_of_turn=null", "rollout.stop_token_ids=[40]"], "Two?", (END_OF_TEXT, 40)),
        (["rollout.ignore_eos=true"], "Two?", ()),
        (["rollout.ignore_eos=true", "rollout.stop_token_ids=[40]"], "Two?", (40,)),
    ],
)
def test_which_ids_end_a_response(case, overrides, prompt, stop_ids):
    folder = case("end-of-turn")
    write_jsonl(folder / "data.jsonl", [{"prompt": prompt, "answer": "2"}])
    _, tasks = open_job(folder, *overrides)
    assert tasks.draw(1)[0].prompt.sampling.stop_ids == tasks.for_evaluation()[0].prompt.sampling.stop_ids == stop_ids


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.stop_token_ids=[295]", "below the model's vocab_size, 295"),
        ("rollout.end_of_turn=<|im_stop|>", "must be one token"),
        (f"rollout.stop={[f's{n}' for n in range(32)]}", "at most 31 strings"),
        ("reward.reasoning_markers=[<a>]", "reward.reasoning_markers"),
    ],
)
def test_stops_and_markers_that_cannot_be_honoured_are_refused(case, override, message):
    with pytest.raises(UserError, match=message):
        open_job(case("end-of-turn"), override)


def test_a_template_whose_end_of_turn_is_no_token_gets_a_warning(case):
    folder = case("end-of-turn")
    (folder / "model/chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}\n### End\n{% endfor %}")
    (warning,) = warnings_of(open_job(folder)[1])
    assert "'### End'" in warning and "rollout.stop" in warning
    assert warnings_of(open_job(folder, "rollout.stop=['### End']")[1]) == []
    assert warnings_of(open_job(folder, "data.chat=false")[1]) == []
