"""Generating the model, data, reward and config that `megarl doctor --run` trains with."""

import json
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megarl.core.files import write_json
from megarl.models.families import read_architecture
from megarl.models.weight_table import hf_shapes

_END = "<|end|>"
# As small as SGLang's GPU kernels accept: a head size of 128, and matrix sizes that divide by 128.
_MODEL = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 384,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 256,
    "dtype": "float32",
}
# It varies within every group, so that each step has a gradient.
_REWARD = """import zlib


def reward_func(data_source, solution_str, ground_truth, extra_info):
    return zlib.crc32(solution_str.encode()) % 5 / 4
"""


def write_trial(folder: Path) -> Path:
    """Write the trial's files into `folder`, and return the config's path. The run will go to `folder`/run."""
    _write_model(folder / "model")
    problems = [{"prompt": f"What is {n} + {7 * n}?", "answer": 8 * n} for n in range(32)]
    (folder / "problems.jsonl").write_text("".join(json.dumps(problem) + "\n" for problem in problems))
    (folder / "reward.py").write_text(_REWARD)
    config = {
        "model": {"path": str(folder / "model")},
        "data": {"train": str(folder / "problems.jsonl")},
        "reward": {"path": str(folder / "reward.py"), "workers": 1},
        # With small buckets a push has several, as a real one does. With few requests, few CUDA graphs are captured.
        "rollout": {
            "engine": "sglang",
            "prompts": 8,
            "samples": 4,
            "max_new_tokens": 16,
            "concurrency": 32,
            "bucket_mb": 1,
            "max_restarts": 0,
        },
        "optim": {"lr": 0.003},  # So large that a server with the weights of the step before is far off.
        "run": {"dir": str(folder / "run"), "steps": 2, "save_rollouts": True},
    }
    (folder / "trial.yaml").write_text(yaml.safe_dump(config))
    return folder / "trial.yaml"


def _write_model(folder: Path) -> None:
    """Write a random Qwen3 model with a byte-level tokenizer in Hugging Face format."""
    folder.mkdir()
    write_json(folder / "config.json", _MODEL)
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(1.0 if "norm" in name else 0.0, 0.05, shape).astype(np.float32)
        for name, shape in hf_shapes(read_architecture(_MODEL, "the trial's model")).items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END})
