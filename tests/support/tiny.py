"""Tiny random models with a byte-level tokenizer, and rollouts for them."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from megarl.models import families

FAMILIES = families.FAMILIES  # Tests that cover every family therefore cover a new one.
VOCABULARY = 261  # Odd, so that tensor parallelism must pad it.
EOS = 258
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SIGMOID = _EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
_LATENT = _SIGMOID | {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8}
_LINEAR = {
    # With random weights some heads give almost 0, and their norm magnifies rounding. At an epsilon of 1e-6, changing
    # the weights' last bit moves the oracle itself by more than the tests allow. At this one it is as steady as Qwen3.
    "rms_norm_eps": 1e-2,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
# Each family's changes to the config in `write_tiny_model`.
_FAMILY_FIELDS = {
    "deepseek_v3": _LATENT
    | {
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
        # Three experts from two groups: Megatron would rank each group by its best expert alone.
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 8.0,
            "original_max_position_embeddings": 64,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "glm4_moe": _SIGMOID | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 1.5},
    "glm4_moe_lite": _LATENT | {"qk_nope_head_dim": 8, "v_head_dim": 16},
    "qwen3_5": _LINEAR | {"tie_word_embeddings": True},
    "qwen3_5_moe": _LINEAR | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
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
    fields |= _FAMILY_FIELDS[family.removesuffix("_text")] | changes
    if has_vision := family in ("qwen3_5", "qwen3_5_moe"):
        tied, vision = (
            fields.get("tie_word_embeddings", False),
            _VISION | {"out_hidden_size": fields["hidden_size"], "patch_size": 2},
        )
        fields = {"text_config": fields, "vision_config": vision, "tie_word_embeddings": tied}
    loader = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    model = loader.from_config(AutoConfig.for_model(family, **fields))
    for name, parameter in model.named_parameters():  # Biases of 0 and norms of 1 would hide mistakes.
        is_scale = "norm" in name and (not family.startswith("qwen3_5") or "linear_attn" in name)
        parameter.data.normal_(-2.0 if "A_log" in name else float(is_scale), 0.4 if "conv1d" in name else 0.1)
    model.to(dtype)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias = 0.1 * torch.randn(len(module.weight))
    # Qwen3.5's released files stack the experts, as transformers does in memory.
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not has_vision)
    if has_vision or "num_nextn_predict_layers" in fields:
        _add_tensor(
            folder, "mtp.fc.weight" if has_vision else f"model.layers.{fields['num_hidden_layers']}.eh_proj.weight"
        )
    make_tokenizer().save_pretrained(folder)
    return folder


def _add_tensor(folder, name):
    """Add a tensor for multi-token prediction, which released files have and transformers does not build."""
    path = min(folder.glob("*.safetensors"))
    save_file(load_file(path) | {name: torch.randn(32, 64).bfloat16()}, path, {"format": "pt"})
    if (index := folder / "model.safetensors.index.json").exists():
        content = json.loads(index.read_text())
        content["weight_map"][name] = path.name
        index.write_text(json.dumps(content))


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
