"""The text and the context that an environment gives its reward."""

import asyncio

import numpy as np
import pytest

from megarl import Dialogue, Environment, Episode, Score
from megarl.config.schema import Config, DataConfig, RewardConfig
from megarl.core.records import Problem, ReasoningMarkers, Sampling, Task
from megarl.data.prompts import PromptEncoder
from tests.support.agents import Scripted, tokenizer_with
from tests.support.tiny import CHAT_TEMPLATE, EOS

OPENS_REASONING = CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
PROBLEM = Problem("Two?", "2", "s")


def user(text):
    return {"role": "user", "content": text}


class Recorder:
    """A reward that keeps what it is given."""

    def __init__(self):
        self.calls = []

    async def score(self, problem, response, context):
        self.calls.append((response, context))
        return Score(0.0)


def scored(kind, config, tokenizer, replies, problem=PROBLEM, samples=1):
    """Return each response that the environment scores, with its context."""
    (ids,) = PromptEncoder(config.data, tokenizer).encode_problems([problem], "file")
    task, reward = Task(problem, np.array(ids), 0, samples, Sampling(99, stop_ids=(EOS,)), 0), Recorder()
    asyncio.run(kind(config, tokenizer, reward, 999).run(task, Scripted(tokenizer, replies)))
    return reward.calls


def test_the_reward_gets_the_prompt_with_its_template_and_system_message():
    tokenizer, problem = tokenizer_with(CHAT_TEMPLATE), Problem("Two?", "2", "s", {"hint": "even"})
    config = Config(data=DataConfig(template="{prompt} It is {hint}.", chat=True, system="Box it."))
    ((text, context),) = scored(Environment, config, tokenizer, ["ab"], problem)
    assert context.prompt == [{"role": "system", "content": "Box it."}, user("Two? It is even.")]
    assert (text, context.num_turns, context.response_ids.tolist()) == ("ab", 1, [*tokenizer.encode("ab"), EOS])
    ((_, context),) = scored(Environment, Config(data=DataConfig(template="Q: {prompt}")), tokenizer, ["ab"])
    assert context.prompt == "Q: Two?"


@pytest.mark.parametrize(
    ("template", "settings", "is_opened"),
    [
        (OPENS_REASONING, {"chat": True}, True),
        (OPENS_REASONING, {}, False),
        (OPENS_REASONING.replace("<think>", "<think></think>"), {"chat": True}, False),
        (CHAT_TEMPLATE, {"chat": True, "system": "Begin with <think>"}, False),
        (CHAT_TEMPLATE, {"template": "Reason in <think> tags. {prompt}"}, False),
        (CHAT_TEMPLATE, {"template": "{prompt}\nAssistant: <think>"}, True),
    ],
)
def test_whether_the_prompt_opened_the_reasoning(template, settings, is_opened):
    config, tokenizer, reward = Config(data=DataConfig(**settings)), tokenizer_with(template), Recorder()
    ((_, played),) = scored(Environment, config, tokenizer, ["ab"])
    asyncio.run(Environment(config, tokenizer, reward, 999).score(PROBLEM, "ab"))  # As from a plug-in's own `run`.
    ((_, direct),) = reward.calls
    assert played.reasoning == direct.reasoning == ReasoningMarkers(is_opened_by_prompt=is_opened)
    assert played.prompt == direct.prompt and direct.response_ids is None


def test_reasoning_markers_survive_decoding_though_they_are_special():
    tokenizer = tokenizer_with(CHAT_TEMPLATE + "{# [/THINK] #}")
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    reply = ["[THINK]a<|start|>[/THINK]b"]
    assert scored(Environment, Config(), tokenizer, reply)[0][0] == "[THINK]a[/THINK]b"
    assert scored(Environment, Config(reward=RewardConfig(reasoning_markers="none")), tokenizer, reply)[0][0] == "ab"
    kept = scored(Environment, Config(reward=RewardConfig(special_tokens=True)), tokenizer, reply)[0][0]
    assert kept == reply[0] + "<|end|>"


def test_a_plug_in_that_scores_by_problem_and_text_gets_each_turns_context():
    class Retry(Environment):
        async def play(self, task, sampler, seed):
            first, beside = [await sampler.generate(task.prompt_ids, task.sampling, seed) for _ in range(2)]
            second = await sampler.generate(np.append(task.prompt_ids, first.output_ids), task.sampling, seed)
            for row in (first, beside):
                await self.score(task.problem, self.decode(row))
            return Episode([first], await self.score(task.problem, self.decode(second)))

        async def score(self, problem, response):
            return await super().score(problem, response)

    tokenizer = tokenizer_with(CHAT_TEMPLATE)
    calls = scored(Retry, Config(), tokenizer, ["x", "y", "z"], samples=2)
    seen = [(text, context.num_turns, tokenizer.decode(context.response_ids)) for text, context in calls]
    assert seen == [("x", 1, "x<|end|>"), ("y", 1, "y<|end|>"), ("z", 2, "x<|end|>z<|end|>")] * 2


def test_a_dialogue_of_a_plain_prompt_ends_its_turns_and_counts_them():
    class Again(Dialogue):
        stop_strings = ("!",)

        async def respond(self, chat):
            return [user("Again.")] if len(chat.messages) < 4 else []

    class Watching(Scripted):
        async def generate(self, prompt_ids, sampling, seed):
            samplings.append(sampling)
            return await super().generate(prompt_ids, sampling, seed)

    tokenizer, samplings, reward = tokenizer_with(CHAT_TEMPLATE), [], Recorder()
    config = Config(data=DataConfig(template="{prompt} {row.meta.hint}"))
    dialogue, problem = Again(config, tokenizer, reward, 999), Problem("Two?", "2", "s", {"meta": {"hint": "Even."}})
    task = Task(problem, np.zeros(1), 0, 1, Sampling(9, stop_ids=(7,), stop_strings=("?",)), 0)
    asyncio.run(dialogue.check())
    asyncio.run(dialogue.run(task, Watching(tokenizer, ["x", "y"])))
    ((text, context),) = reward.calls
    assert (text, context.num_turns, context.prompt) == ("y", 2, [user("Two? Even.")])
    assert tokenizer.decode(context.response_ids) == "x<|end|>y<|end|>"
    assert {(sampling.stop_ids, sampling.stop_strings) for sampling in samplings} == {((7, EOS), ("?", "!"))}


def test_the_reward_gets_the_opening_that_its_episode_was_shown():
    class NewGame(Dialogue):
        games = 0

        def opening(self, problem):
            self.games += 1
            return [user(f"Game {self.games}.")]

        async def respond(self, chat):
            return []

        async def grade(self, chat):
            return await self.score(chat.problem, chat.messages[0]["content"])

    calls = scored(NewGame, Config(), tokenizer_with(CHAT_TEMPLATE), ["x"], samples=2)
    assert len(calls) == 2 and all(context.prompt == [user(shown)] for shown, context in calls)
