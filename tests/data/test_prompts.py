"""Prompts as token ids, and what a chat template tells about replies."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from megarl import UserError
from megarl.config.schema import Config, DataConfig, RewardConfig
from megarl.core.records import Problem, ReasoningMarkers
from megarl.data.chat_template import end_of_turn_id, reasoning_markers
from megarl.data.prompts import PromptEncoder, load_prompts
from megarl.data.reading.readers import data_sources
from tests.support.agents import qwen3_tokenizer, tokenizer_with
from tests.support.tiny import CHAT_TEMPLATE, EOS, write_jsonl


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
