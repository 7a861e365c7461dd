"""A node of H100s and two small models, for tests that plan a run and never start it."""

from megarl.models.families import read_architecture
from megarl.planning.hardware import Machine

H100 = Machine("", tuple("01234567"), "H100", 79 * 2**30, (9, 0), 2**41, has_te=True)
DENSE = {
    "model_type": "qwen3", "vocab_size": 1000, "hidden_size": 512, "intermediate_size": 768, "num_hidden_layers": 12,
    "num_attention_heads": 8, "num_key_value_heads": 2,
}  # fmt: skip
MODEL = read_architecture(DENSE, "")
MOE = read_architecture(DENSE | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 256}, "")
