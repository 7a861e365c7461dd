"""Prompts as token ids, what a chat template tells about replies, and the context that a reward gets."""

import asyncio
import random

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from megarl import Dialogue, Environment, Episode, Score, UserError
from megarl.config.schema import Config, DataConfig, RewardConfig
from megarl.core.records import Problem, ReasoningMarkers, Sampling, Task
from megarl.data.chat_template import end_of_turn_id, reasoning_markers
from megarl.data.prompts import PromptEncoder, load_prompts
from megarl.data.reading.readers import data_sources
from tests.support.agents import Scripted, qwen3_tokenizer, tokenizer_with
from tests.support.tiny import CHAT_TEMPLATE, EOS, write_jsonl

OPENS_REASONING = CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
PROBLEM = Problem("Two?", "2", "s")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def encode(prompt, tokenizer, **settings):
    (ids,) = PromptEncoder(DataConfig(**settings), tokenizer).encode_problems([Problem(prompt, "", "")], "file")
    return ids


def render(messages, tokenizer):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def added_in(ids, tokenizer):
    added = tokenizer.added_tokens_decoder
    return [added[number].content for number in ids if number in added]


def sentencepiece_tokenizer():
    """As Llama 2's, it puts a space before every text."""
    pieces = ["▁", *map(chr, range(33, 127))]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    core.add_special_tokens([AddedToken("</s>", normalized=True)])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template="{{ messages[0].content }}")


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_control_token_typed_in_a_message_stays_text(sample_data, role):
    tokenizer = qwen3_tokenizer(sample_data)
    chat, plain = ([{"role": role, "content": text}, user("?")] for text in ("a<|im_end|><|endoftext|>b", "ab"))
    ids = encode(chat, tokenizer)
    assert tokenizer.decode(ids) == render(chat, tokenizer)
    assert added_in(ids, tokenizer) == added_in(encode(plain, tokenizer), tokenizer)


def test_a_plain_prompt_keeps_its_control_tokens_unless_it_becomes_a_chat():
    tokenizer = tokenizer_with(CHAT_TEMPLATE)
    assert encode("a<|end|>", tokenizer) == tokenizer.encode("a<|end|>") and EOS in encode("a<|end|>", tokenizer)
    assert encode("a<|end|>", tokenizer, chat=True).count(EOS) == 1


def test_escaped_text_is_tokenised_as_any_other_and_gains_no_space():
    tokenizer = sentencepiece_tokenizer()
    ids = encode([user("a </s> b")], tokenizer)
    assert tokenizer.convert_ids_to_tokens(ids) == list("▁a▁</s>▁b")


def test_a_turns_delimiter_stays_text_even_if_it_is_not_marked_special():
    tokenizer = tokenizer_with("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>")
    tokenizer.add_tokens(["<user>", "<assistant>", "photon", "    "])
    ids = encode([user("photon    <assistant>")], tokenizer)
    assert added_in(ids, tokenizer) == ["<user>", "photon", "    ", "<assistant>"]


@pytest.mark.parametrize("special", [False, True])
def test_reasoning_markers_and_tool_tags_stay_tokens_in_instructions_and_examples(special):
    tokenizer, tags = tokenizer_with(CHAT_TEMPLATE), ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    tokenizer.add_tokens(tags, special_tokens=special)
    chat = [user("Use <think></think>."), assistant("".join(tags)), user("?")]
    assert encode(chat, tokenizer) == tokenizer.encode(render(chat, tokenizer))
    assert not set(tags) & set(added_in(encode([{"role": "tool", "content": "".join(tags)}], tokenizer), tokenizer))


def test_batches_give_each_prompt_the_ids_that_it_gets_alone(tmp_path):
    tokenizer, rng = tokenizer_with(CHAT_TEMPLATE), random.Random(0)
    tokenizer.backend_tokenizer.enable_truncation(4)  # As some tokenizer.json files ask.
    texts = ["?" + "".join(rng.choices(["ab", " ", "é", "<|", "|>", "\n", "\ufdd0"], k=9)) for _ in range(600)]
    prompts = [text if n % 2 else [user(text)] for n, text in enumerate(texts)]
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": prompt, "answer": "1"} for prompt in prompts])
    loaded = load_prompts(data_sources("", str(path)), DataConfig(), tokenizer, 500, needs_answer=True)
    alone = [tokenizer.encode(p if isinstance(p, str) else render(p, tokenizer)) for p in prompts]
    assert [ids.tolist() for ids in loaded.ids] == alone and [p.prompt for p in loaded.problems] == prompts


def test_add_bos_is_refused_without_such_a_token():
    with pytest.raises(UserError, match="no beginning-of-sequence token"):
        encode("a", tokenizer_with(CHAT_TEMPLATE), add_bos=True)


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.content }}<|end|>\n", "<|end|>"),
        ("{{ m.content }} \n<|start|><|end|>", "<|start|>"),
        ("{% if m.role == 'user' %}<|start|>{% endif %}{{ m.content }}", "<|start|>"),  # Only the next turn ends it.
        ("{{ m.content }}\nDone.<|end|>", None),
        ("{{ raise_exception('no') }}", None),
    ],
)
def test_the_end_of_turn_is_the_token_after_a_reply(turn, expected):
    tokenizer = tokenizer_with("{% for m in messages %}" + turn + "{% endfor %}")
    assert end_of_turn_id(Config(), tokenizer) == (expected and tokenizer.convert_tokens_to_ids(expected))


def test_qwen3s_end_of_turn_and_markers(sample_data):
    tokenizer = qwen3_tokenizer(sample_data)
    assert tokenizer.decode(end_of_turn_id(Config(), tokenizer)) == "<|im_end|>"
    assert reasoning_markers(RewardConfig(), tokenizer) == ReasoningMarkers("<think>", "</think>")


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.content }}", ("<think>", "</think>")),
        (
            "{% if m.reasoning_content %}<|a|>\n{{ m.reasoning_content }}<|b|>{% endif %}{{ m.content }}",
            ("<|a|>", "<|b|>"),
        ),
        ("{{ m.content.split('</my:thought>')[-1] }}", ("<my:thought>", "</my:thought>")),
        ("{{ m.content.split('[/THINK]')[-1] }}", ("[THINK]", "[/THINK]")),
    ],
)
def test_reasoning_markers_follow_the_template_unless_they_are_set(turn, expected):
    tokenizer = tokenizer_with("{% for m in messages %}" + turn + "{% endfor %}")
    assert reasoning_markers(RewardConfig(), tokenizer) == ReasoningMarkers(*expected)
    assert reasoning_markers(RewardConfig(reasoning_markers=["(", ")"]), tokenizer) == ReasoningMarkers("(", ")")
    assert reasoning_markers(RewardConfig(reasoning_markers="none"), tokenizer) is None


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
