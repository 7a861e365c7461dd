"""Which weights of a model have low-rank adapters (LoRA), and the table of those adapters. Imports no torch.

An adapter adds `scale * B @ A` to one Hugging Face tensor, so that PEFT's files map to it one to one. An expert's gate
and up projections share an adapter, since transformers holds them as one tensor. Every tensor-parallel rank has all of
A and B.
"""

import re
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from megarl.core.errors import UserError, nearest
from megarl.models.architecture import Architecture
from megarl.models.weight_map import HfRows, Weight
from megarl.models.weight_table import HEAD, weight_table

EXPERTS = "mlp.experts."
GATE_UP = "gate_up_proj"
_PROJECTION = re.compile(r"model\.layers\.\d+\.(?P<module>.*_proj\w*)\.weight")
RATES = ("in_proj_a", "in_proj_b")  # Of linear attention. They have one row for each head, so `all` leaves them out.
_FUSED_IN_SGLANG = {
    "q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj", "gate_proj": GATE_UP, "up_proj": GATE_UP,
    "in_proj_qkv": "in_proj_qkvz", "in_proj_z": "in_proj_qkvz",
}  # fmt: skip


@dataclass(frozen=True)
class Lora:
    """The shape of a model's adapters."""

    rank: int
    alpha: float
    modules: tuple[str, ...]  # Sorted, and relative to a layer, such as `self_attn.q_proj` or `mlp.experts.down_proj`.

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Adapter:
    """One pair of factors."""

    module: str  # As in `Lora.modules`.
    hf_rows: tuple[tuple[str, int], ...]  # The tensors that it changes and their rows, in the order of B's rows.
    a: Weight  # [rank, inputs]
    b: Weight  # [outputs, rank]


def choose_modules(targets: str | list[str], model: Architecture) -> tuple[str, ...]:
    """Return the modules that `lora.targets` names. As in PEFT, a name stands for every module that ends with it."""
    modules = adaptable_modules(model)
    if targets == "all":
        return tuple(module for module in modules if not module.endswith(RATES))
    if not targets:
        raise UserError("lora.targets is empty. Name some modules, or set it to all.")
    wanted = [*targets]
    if EXPERTS + GATE_UP in modules and (halves := {"gate_proj", "up_proj"} & set(targets)):
        if len(halves) == 1:
            raise UserError("lora.targets: an expert's gate_proj and up_proj share one adapter. Name both, or neither.")
        wanted = [*(name for name in targets if name not in halves or _ending_with(name, modules)), GATE_UP]
    for name in wanted:
        if not _ending_with(name, modules):
            names = sorted({module.rpartition(".")[2] for module in modules})
            raise UserError(
                f"lora.targets: this model has no projection {name}. It has {', '.join(names)}. "
                f"Did you mean {nearest(name, names)}?"
            )
    return tuple(sorted({module for name in wanted for module in _ending_with(name, modules)}))


@cache
def adaptable_modules(model: Architecture) -> tuple[str, ...]:
    """Return every module that can have an adapter."""
    return tuple(sorted({module for weight in weight_table(model) for module in _modules_of(weight)}))


@cache
def adapter_table(model: Architecture, lora: Lora) -> dict[Weight, tuple[Adapter, ...]]:
    """Return the adapters of each weight that has any, in the model's order."""
    table = {}
    for weight in weight_table(model):
        modules = [item for item in _modules_of(weight).items() if item[0] in lora.modules]
        if modules:
            table[weight] = tuple(_adapter(weight, module, hf_rows, lora.rank) for module, hf_rows in modules)
    return table


@cache
def saved_table(model: Architecture, lora: Lora | None) -> tuple[Weight, ...]:
    """Return the weights that a checkpoint holds: all of them or, with LoRA, the adapters and any value head."""
    if lora is None:
        return weight_table(model)
    factors = [w for adapters in adapter_table(model, lora).values() for each in adapters for w in (each.a, each.b)]
    return (*factors, *(weight for weight in weight_table(model) if model.value_head and weight.name == HEAD))


def sglang_modules(lora: Lora) -> tuple[str, ...]:
    """Return the names of SGLang's layers that get the adapters. It fuses some projections into one."""
    leaves = (module.rpartition(".")[2] for module in lora.modules)
    names = {_FUSED_IN_SGLANG.get(leaf, leaf) for leaf in leaves}
    # SGLang's command line has no names for linear attention's projections, though `all` includes them.
    return ("all",) if names & {"in_proj_qkvz", "out_proj"} else tuple(sorted(names))


def rows_of_b(base: Weight, adapters: tuple[Adapter, ...], parts: list[range]) -> list[int]:
    """Return, for these rows of a Megatron weight, their rows in the adapters' Bs laid end to end.

    A row that has no adapter gets the number after the last.
    """
    firsts, end = {}, 0
    for name, rows in (item for adapter in adapters for item in adapter.hf_rows):
        firsts[name], end = end, end + rows
    return [
        firsts[source.hf_name] + row if source.hf_name in firsts else end
        for part in parts
        for source in base.sources_of(part)
        for row in range(source.start, source.start + source.rows)
    ]


def _ending_with(name: str, modules: tuple[str, ...]) -> list[str]:
    return [module for module in modules if f".{module}".endswith(f".{name}")]


def _modules_of(weight: Weight) -> dict[str, tuple[tuple[str, int], ...]]:
    """Return the projections in a Megatron weight, each with its Hugging Face tensors and their rows."""

    def module(item: tuple[str, int]) -> str:
        found = _PROJECTION.fullmatch(item[0])
        if found and weight.expert is not None:
            return EXPERTS + ("down_proj" if found["module"].endswith("down_proj") else GATE_UP)
        return found["module"] if found else ""

    tensors = [(name, shape[0]) for name, shape in weight.hf_shapes.items()]
    return {name: tuple(own) for name, own in groupby(tensors, module) if name}


def _adapter(base: Weight, module: str, hf_rows: tuple[tuple[str, int], ...], rank: int) -> Adapter:
    leaf = module.rpartition(".")[2]
    hf_module = f"model.layers.{base.layer}.{module if base.expert is None else f'{EXPERTS}{base.expert}.{leaf}'}"

    def factor(kind: str, rows: int, columns: int | None) -> Weight:
        name, key = (f"{of_base.removesuffix('.weight')}.{leaf}.{kind}" for of_base in (base.name, base.key))
        source = HfRows(f"{hf_module}.{kind}.weight", 0, rows)
        return Weight(name, key, (source,), columns, "none", base.layer, base.expert, base.stack_index)

    outputs = sum(rows for _, rows in hf_rows)
    return Adapter(module, hf_rows, factor("lora_A", rank, base.columns), factor("lora_B", outputs, rank))
