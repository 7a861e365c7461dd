"""Which buckets each pipeline stage sends, and when. Imports no torch.

A schedule follows from the model and the layout alone, so every rank works out the same one, once, and a push never
has to announce a bucket.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain, zip_longest

from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.models.stage_weights import experts_per_rank, stage_weights
from megarl.planning.push_buffers import buckets_per_gather
from megarl.weight_sync.buckets import EMPTY, Bucket, BucketFormat


def lead_gathers(model: Architecture, layout: Layout, form: BucketFormat, stage: int) -> list[Sequence[Bucket]]:
    """Return the buckets that a stage's lead broadcasts, in order. Those of one entry are gathered together."""
    weights = stage_weights(model, layout, stage)
    singly = [*form.cut(weights.embedding), *form.cut(weights.dense)]
    experts = batched(form.cut(weights.experts), buckets_per_gather(form.gathered_limit, layout.ep))
    return [*batched(singly, 1), *experts, *batched(form.cut(weights.head), 1)]


def broadcast_order(model: Architecture, layout: Layout, form: BucketFormat) -> list[tuple[int, Bucket]]:
    """Return every bucket with its stage, in the order in which the servers take them.

    An SGLang server takes one at a time. The stages alternate, so that each prepares its next bucket meanwhile.
    """
    by_stage = [chain(*lead_gathers(model, layout, form, stage)) for stage in range(layout.pp)]
    return [(stage, bucket) for turn in zip_longest(*by_stage) for stage, bucket in enumerate(turn) if bucket]


@dataclass(frozen=True)
class Round:
    """One step of a push on shared devices, in which every rank receives a bucket from each stage at once."""

    by_part: list[Sequence[Bucket]]  # [part of the experts][stage]. Any other weights are one part, which all need.
    of_experts: bool = False
    only_stage: int | None = None  # For the embedding and the output layer, which are too large to share a round.

    def bucket(self, stage: int, part: int | None) -> Bucket:
        """Return what `stage` sends to a rank whose server needs that part of the experts. None means no server."""
        if self.only_stage is not None:  # It is broadcast, so it reaches every rank.
            return self.by_part[0][stage]
        return EMPTY if part is None else self.by_part[part if self.of_experts else 0][stage]


def shared_rounds(model: Architecture, layout: Layout, form: BucketFormat, parts: int) -> list[Round]:
    """Return the rounds of a push to servers whose GPUs each hold one of `parts` runs of consecutive experts."""
    stages = [stage_weights(model, layout, stage) for stage in range(layout.pp)]
    per_part = experts_per_rank(model, parts)
    form = replace(form, limit=form.limit / layout.pp)  # The stages' buckets reach a server as one.

    def turns(by_stage: list[list[Bucket]]) -> list[Sequence[Bucket]]:
        return list(zip_longest(*by_stage, fillvalue=EMPTY))

    def expert_turns(part: int) -> list[Sequence[Bucket]]:
        return turns([form.cut(w for w in stage.experts if (w.expert or 0) // per_part == part) for stage in stages])

    by_part = zip_longest(*map(expert_turns, range(parts)), fillvalue=[EMPTY] * layout.pp)
    return [
        *(Round([turn], only_stage=0) for turn in turns([form.cut(stage.embedding) for stage in stages])),
        *(Round([turn]) for turn in turns([form.cut(stage.dense) for stage in stages])),
        *(Round(list(turn), of_experts=True) for turn in by_part),
        *(Round([turn], only_stage=layout.pp - 1) for turn in turns([form.cut(stage.head) for stage in stages])),
    ]
