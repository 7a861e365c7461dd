"""Tokenizers that are unusual or broken, and prompts that lack a BOS token."""

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from megarl import UserError
from megarl.checkpoint.model_folder import open_model
from megarl.checkpoint.tokenizer import name_plain_class, read_tokenizer
from tests.rollout.cases import BOS, CASES, edit_json, first_episode, open_job, warnings_of
from tests.support.tiny import make_tokenizer


def test_tokenizer_json_is_followed_whatever_class_is_named(case):
    episode = first_episode(case("llama-tokenizer-class"))
    assert episode.text == "The answer is four" and episode.score.reward == 1
    published = Tokenizer.from_file(str(CASES / "llama-tokenizer-class/model/tokenizer.json"))
    assert "What is the sum of two and two?" in published.decode(episode.rows[0].prompt_ids.tolist())


def test_an_exported_folder_names_a_class_that_keeps_the_spaces(tmp_path):
    source = open_model(CASES / "llama-tokenizer-class/model", "model.path")
    source.copy_config_and_tokenizer(tmp_path, None)
    ids = source.load_tokenizer().encode("two and two")
    for folder in (tmp_path, source.tokenizer_folder(tmp_path / "for-server")):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.encode("two and two") == ids and tokenizer.decode(ids) == "two and two"
        assert tokenizer.eos_token == "<|im_end|>" and tokenizer.chat_template


def test_an_exported_folder_keeps_a_class_that_agrees(case, tmp_path):
    model = case("end-of-turn") / "model"
    edit_json(model / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    open_model(model, "model.path").copy_config_and_tokenizer(tmp_path, None)
    assert (tmp_path / "tokenizer_config.json").read_bytes() == (model / "tokenizer_config.json").read_bytes()


def test_a_tokenizer_that_cannot_round_trip_is_refused(case):
    folder = case("llama-tokenizer-class")
    edit_json(folder / "model/tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    with pytest.raises(UserError, match=r"cannot round-trip a sentence.*Thesumof"):
        open_job(folder)
    open_model(folder / "model", "model.path").copy_config_and_tokenizer(folder, None)  # It can still be converted.
    assert (folder / "tokenizer_config.json").read_bytes() == (folder / "model/tokenizer_config.json").read_bytes()


def test_tokens_that_only_the_named_class_supplies_are_kept(tmp_path):
    core = make_tokenizer().backend_tokenizer
    core.add_special_tokens(["<s>", "</s>"])
    core.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    for _ in ("as given", "as exported"):
        tokenizer = read_tokenizer(tmp_path)
        assert (tokenizer.bos_token, tokenizer.eos_token_id) == ("<s>", core.token_to_id("</s>"))
        name_plain_class(tmp_path, tmp_path)


def test_a_plain_prompt_without_its_bos_gets_a_warning_that_names_the_setting(case):
    folder = case("no-bos")
    _, without = open_job(folder)
    (warning,) = warnings_of(without)
    assert "data.add_bos=true" in warning and "<|begin_of_text|>" in warning
    expected = [BOS, *without.train.ids[0]]
    typed = "data.template=<|begin_of_text|>{prompt}"
    for overrides in (["data.add_bos=true"], [typed], [typed, "data.add_bos=true"]):
        _, tasks = open_job(folder, *overrides)
        assert tasks.train.ids[0].tolist() == expected and warnings_of(tasks) == []
    _, cut = open_job(folder, "data.add_bos=true", "data.max_prompt_tokens=3", "data.overlong=cut_left")
    assert cut.train.ids[0].tolist() == [BOS, *expected[-2:]]


def test_a_bos_is_missed_only_where_the_folder_asks_for_one(case):
    folder = case("end-of-turn")
    assert warnings_of(open_job(folder, "data.chat=false")[1]) == []
    edit_json(folder / "model/tokenizer_config.json", add_bos_token=True)
    assert "data.add_bos" in warnings_of(open_job(folder, "data.chat=false")[1])[0]
    assert open_job(folder, "data.chat=false", "data.add_bos=true")[1].train.ids[0][0] == BOS
    assert warnings_of(open_job(folder)[1]) == []
