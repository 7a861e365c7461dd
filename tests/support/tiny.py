"""Tiny random models with a byte-level tokenizer, and rollouts for them."""

import json

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from megarl.models import families

FAMILIES = families.FAMILIES  # Tests that cover every family therefore cover a new one.
VOCABULARY = 261  # Odd, so that tensor parallelism must pad it.
EOS = 258
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Each family's changes to the config in `write_tiny_model`.
_FAMILY_FIELDS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"head_dim": 16, "sliding_window": None},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 16},
    "qwen3_moe": {
        "head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
    },
}


def make_tokenizer():
    """Return a byte-level tokenizer with one merge, two special tokens and a chat template."""
    vocabulary = {piece: n for n, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=CHAT_TEMPLATE)


def write_tiny_model(folder, family, dtype=torch.float32, shard_size="1GB", **changes):
    """Save a random four-layer model of a family, with the tokenizer. `changes` are fields of its config."""
    fields = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields | _FAMILY_FIELDS[family] | changes))
    for name, parameter in model.named_parameters():  # Biases of 0 and norms of 1 would hide mistakes.
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def edit_config(folder, remove=(), **changes):
    """Change or remove fields of the config.json in `folder`."""
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in remove}))


def ragged_rows(seed):
    """Return a rollout of uneven groups in mixed order, with every kind of shared prefix and some zero gradients."""
    rng = np.random.default_rng(seed)

    def ids(low, high):
        return rng.integers(VOCABULARY, size=rng.integers(low, high)).tolist()

    system, rows = ids(5, 6), []

    def add(group, prompt, output, reward, **more):
        rows.append({"group": group, "prompt_ids": prompt, "output_ids": output, "reward": reward, **more})

    for group, size in enumerate([4, 3, 1, 5]):
        prompt, opening = (system if group % 2 else []) + ids(1, 20), ids(2, 4)
        for sample in range(size):
            add(group, prompt, (opening if sample % 2 else []) + ids(1, 12), rng.normal())
    add(0, rows[0]["prompt_ids"], rows[0]["output_ids"], 2.0)  # The same response, with another reward.
    add(1, rows[4]["prompt_ids"], [], 0.5)
    for _ in range(3):  # A constant group, whose mean is not exactly its reward in floating point.
        add(4, system, ids(1, 6), 0.1)
    for episode, turns in enumerate([3, 1]):  # Each turn's prompt extends the turn before.
        history = [*system, 7, 8]
        for _ in range(turns):
            add(5, history, ids(2, 6), float(episode), episode=episode)
            history = history + rows[-1]["output_ids"] + ids(1, 9)
    rows[2], rows[11] = rows[11], rows[2]
    return rows


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rollouts(folder, steps):
    """Save each step's rows as `rollout.replay` reads them."""
    for step, rows in enumerate(steps, 1):
        write_jsonl(folder / f"step-{step:06d}.jsonl", rows)
    return folder
