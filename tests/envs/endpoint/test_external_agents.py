"""Running a user's agent: what it is given, what it may return, and how it may fail."""

import json
import sys
import time

import psutil
import pytest

from megarl import UserError
from megarl.config.schema import Config
from megarl.envs.external.hidden_fields import without_answers
from tests.support.agents import play

ASK = """
import json, os, subprocess, sys, time, urllib.request

def ask(base_url, api_key, text="Q"):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

def start_daemon():
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open(os.path.join(os.path.dirname(__file__), "pids"), "a") as file:
        print(daemon.pid, os.getpid(), file=file)

def is_first():
    try:
        os.mkdir(os.path.join(os.path.dirname(__file__), "first"))
    except FileExistsError:
        return False
    return True
"""
AS_COMMAND = """
given = json.load(sys.stdin)
print(agent(given, os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]))
"""


def run(folder, body, kind="function", samples=1, answer="Paris", **settings):
    header = f"{'async ' * (kind == 'function')}def agent(problem, url, key):\n"
    (folder / "agent.py").write_text(
        ASK + header + "".join(f"    {line}\n" for line in body) + AS_COMMAND * (kind == "command")
    )
    agent = {"function": f"{folder}/agent.py:agent", "command": f"[{sys.executable}, {folder}/agent.py]"}[kind]
    fixed = {
        "rollout.environment": "external",
        f"agent.{kind}": agent,
        "reward.name": "exact_match",
        "reward.workers": 1,
    }
    settings = fixed | {key.replace("__", "."): value for key, value in settings.items()}
    return play(folder, settings, ["<answer>Paris</answer>"], samples=samples, check=True, answer=answer)


def test_a_command_gets_the_prompt_but_not_the_answer_and_its_output_is_scored(tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")  # The endpoint is reached without it.
    body = ["print(json.dumps(problem))", "return ask(url, key)"]
    (episode,) = run(tmp_path, body, "command", data__template="'Q: {prompt}'")
    assert json.loads(episode.text.splitlines()[0]) == {"prompt": "Q: Capital of France?", "extra_info": {}}
    assert (episode.score.reward, len(episode.rows), episode.transcript[-1]["content"]) == (
        1,
        1,
        "<answer>Paris</answer>",
    )


@pytest.mark.parametrize(
    ("body", "answer", "reward", "error"),
    [
        (["ask(url, key)", "return 0.25"], None, 0.25, ""),
        (["ask(url, key)", "return {'score': 2, 'tests': 3}"], None, 2, ""),
        (["return ask(url, key)"], None, None, "no answer to grade it by"),
        (["ask(url, key)"], "Paris", None, "must return the response's text or a finite reward, not None"),
        (["return 1"], "Paris", None, "did not call the model"),
    ],
)
def test_what_a_function_returns(body, answer, reward, error, tmp_path):
    (episode,) = run(tmp_path, body, answer=answer)
    assert episode.score.reward == reward and error in episode.score.error


@pytest.mark.parametrize(
    ("kind", "fault", "cause"),
    [
        ("function", "1 / 0", "raised ZeroDivisionError"),
        ("function", "os.killpg(0, 15)", "was killed"),
        ("function", "time.sleep(600)", "agent.idle_seconds"),
        ("function", "ask(url, key, 'Q' * 500)", "HTTP Error 400"),
        ("command", "sys.exit('No luck')", "status 1: No luck"),
        ("command", "while True: ask(url, key)", "HTTP Error 400"),
        ("command", "while True: print('y' * 9999)", "printed more than 16 MiB"),
    ],
)
def test_a_fault_ends_only_its_own_episode_and_no_process_is_left(kind, fault, cause, tmp_path):
    body = ["start_daemon()", "reply = ask(url, key)", "if is_first():", f"    {fault}", "return reply"]
    limits = {
        "agent__max_context_tokens": 400,
        "agent__max_calls": 5,
        "agent__idle_seconds": 8 if "sleep" in fault else 99,
    }
    episodes = run(tmp_path, body, kind, samples=3, **limits)
    assert sorted(str(episode.score.reward) for episode in episodes) == ["1.0", "1.0", "None"]
    assert any(cause in episode.score.error for episode in episodes)
    pids, deadline = [*map(int, (tmp_path / "pids").read_text().split())], time.monotonic() + 20
    while any(map(psutil.pid_exists, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert len(pids) == 6


def test_an_outage_is_no_crash_even_inside_a_group_of_errors(tmp_path):
    body = ["ask(url, key)", "import megarl", "raise ExceptionGroup('', [ValueError(), megarl.ServiceError('down')])"]
    (episode,) = run(tmp_path, body, agent__crash_reward=-1)
    assert (episode.score.reward, episode.score.error) == (None, "down")


def test_answers_solutions_and_a_code_rewards_tests_are_hidden_from_a_command():
    config, info = Config(), {"Answer": 5, "metadata": {"solution": "s", "level": 2}, "test_list": ["assert f() == 1"]}
    assert without_answers(info, config) == {"metadata": {"level": 2}, "test_list": info["test_list"]}
    config.reward.name = "code"
    assert without_answers(info, config) == {"metadata": {"level": 2}}


def test_a_crash_can_be_trained_on(tmp_path):
    (episode,) = run(tmp_path, ["ask(url, key)", "1 / 0"], agent__crash_reward=-1)
    assert (episode.score.reward, len(episode.rows), episode.counts["crashed"]) == (-1, 1, 1)


@pytest.mark.parametrize(
    ("source", "message"),
    [("import absent", "fails to load: ModuleNotFoundError"), ("async def agent(problem): ...", "must take")],
)
def test_an_agent_that_cannot_be_called_is_refused_at_the_start(source, message, tmp_path):
    (tmp_path / "agent.py").write_text(source)
    settings = {"rollout.environment": "external", "agent.function": f"{tmp_path}/agent.py:agent", "reward.name": "f1"}
    with pytest.raises(UserError, match=message):
        play(tmp_path, settings, [], check=True)
