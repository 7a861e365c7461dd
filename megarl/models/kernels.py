"""Which kernels a model's layers run on. `planning.hardware.choose_kernels` chooses them. Imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernels:
    """The implementation and precision of a model's layers. The defaults are the plainest, and need no optimizer."""

    te: bool = False  # Transformer Engine's layers, in place of Megatron's local ones.
    varlen_attention: bool = False  # Variable-length FlashAttention, in place of masked SDPA.
    flash_attention_4: bool = False  # Tried first; the run logs which kernel passed its check.
    fla: bool = False  # Linear attention runs on flash-linear-attention's kernel, in place of the torch form.
    gpu_fusions: bool = False  # Megatron's fused activation and MoE permutation.
    fused_accumulation: bool = False  # Weight gradients are added to the float32 buffer inside the matmul.
    compiled_head: bool = False  # The output layer's elementwise work is compiled.
    fp8_recipe: str | None = None
    fp8_format: str = "e4m3"
    bf16_layers: tuple[int, int] = (0, 0)  # With FP8, how many of the first and of the last layers stay in bfloat16.

    def __str__(self) -> str:
        parts = ["TE layers" if self.te else "local layers", "varlen attention" if self.varlen_attention else "SDPA"]
        return ", ".join(parts + ["fla"] * self.fla + [f"FP8 {self.fp8_recipe}"] * bool(self.fp8_recipe))
