"""One setting's supervised data as the trainer's ranks hold it. A demonstration's rows are one group."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from megarl.checkpoint.model_folder import ModelFolder
from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.records import Notice, Rollout, Row
from megarl.data.chat_template import end_of_turn_id
from megarl.data.demonstrations import read_demonstrations
from megarl.data.prompts import bos_added_by
from megarl.data.reading.readers import Source
from megarl.data.supervised_rows import Endings, RowEncoder
from megarl.rollout.group_metadata import GroupMetadata, build_index, describe_group
from megarl.rollout.sources.ranks import ONE_RANK, Ranks


class SupervisedData:
    """Every rank reads all the text, and tokenizes only its share. They must all make the same calls."""

    def __init__(self, config: Config, model: ModelFolder, sources: list[Source], ranks: Ranks = ONE_RANK) -> None:
        """Tokenize everything once, so that a faulty or overlong row is known before any model loads."""
        self._config, self._ranks, self._vocabulary = config, ranks, model.architecture.vocabulary
        self.tokenizer = tokenizer = model.load_tokenizer()
        self._encoder = RowEncoder(
            config.data, tokenizer, _endings(config, model, tokenizer), model.architecture.context
        )
        self.read = read_demonstrations(sources, config.data)
        counts = ranks.concatenate(lambda: [self._count(number) for number in ranks.share_of(range(len(self.read)))])
        self._kept = [number for number, (rows, _) in enumerate(counts) if rows]
        self._overlong = sum(overlong for _, overlong in counts)
        if not self._kept:
            raise UserError(
                f"Every row of {', '.join(source.given for source in sources)} is too long. Raise "
                "data.max_prompt_tokens, or set data.overlong=cut_right."
            )

    def __len__(self) -> int:
        return len(self._kept)

    def rows(self, number: int) -> list[Row]:
        """Return the rows of a demonstration. This is no collective."""
        return self._encoder.rows(self.read[self._kept[number]])[0]

    def rollout(self, numbers: Sequence[int]) -> Rollout:
        """Return the rows of these demonstrations."""

        def describe(number: int) -> tuple[GroupMetadata, int]:
            rows = self.rows(number)
            return describe_group(rows, [0] * len(rows), [0.0] * len(rows)), sum(row.truncated for row in rows)

        groups = self._ranks.concatenate(lambda: [*map(describe, self._ranks.share_of(numbers))])
        index = build_index([metadata for metadata, _ in groups])
        first_row = np.searchsorted(index.group, index.group)

        def fetch(wanted: Sequence[int]) -> list[Row]:
            rows = {group: self.rows(numbers[group]) for group in {index.group[row] for row in wanted}}
            return [rows[index.group[row]][row - first_row[row]] for row in wanted]

        truncated = sum(count for _, count in groups) / len(index)
        metrics = {"rollout/length": float(index.output_length.mean()), "rollout/truncated": truncated}
        return Rollout(index, fetch, has_logprobs=False, metrics=metrics)

    def warnings(self, name: str) -> list[Notice]:
        """Return warnings about what was skipped, dropped, cut or unused. `name` is "training" or "held-out"."""
        data, texts = self._config.data, []
        if skipped := self.read.skipped:
            texts.append(f"{len(skipped)} {name} rows were skipped; {skipped[0]}")
        if self._overlong:
            verb = "dropped" if data.overlong == "drop" else "cut, or dropped if the prompt alone is too long"
            texts.append(f"{self._overlong} {name} responses are beyond the limits on length and were {verb}")
        advice = "If the model needs one, put its name in braces in data.template"
        unused = self.read.unused_fields.items()
        texts += (f"{file}: these fields are unused: {', '.join(own)}. {advice}" for file, own in unused if own)
        bos = bos_added_by(self.tokenizer)
        if (
            bos is not None
            and isinstance(self.read[self._kept[0]].prompt, str)
            and self.rows(0)[0].prompt_ids[0] != bos
        ):
            texts.append("plain prompts lack the BOS token that this model's tokenizer adds. Set data.add_bos=true")
        return [Notice(text, warning=True) for text in texts]

    def _count(self, number: int) -> tuple[int, int]:
        rows, overlong = self._encoder.rows(demonstration := self.read[number])
        for row in rows:
            if not len(row.prompt_ids):
                raise UserError(f"{demonstration.place}: the prompt has no tokens.")
            if (largest := max(row.prompt_ids.max(), row.output_ids.max())) >= self._vocabulary:
                raise UserError(
                    f"model.path: the tokenizer gives id {largest}, but vocab_size is {self._vocabulary}. Is it the "
                    "model's own?"
                )
        return len(rows), overlong


def _endings(config: Config, model: ModelFolder, tokenizer: Any) -> Endings:
    """Return the tokens at which a rollout of this model would stop."""
    stop_ids, end_of_turn = model.stop_ids(tokenizer), end_of_turn_id(config, tokenizer)
    if not stop_ids:
        raise UserError("model.path names no end-of-sequence token. Set eos_token_id in its config.json.")
    of_text = stop_ids[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    of_turn = of_text if end_of_turn is None else end_of_turn
    return Endings((*stop_ids, of_turn), of_text, of_turn)
