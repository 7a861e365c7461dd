"""The `curriculum` section of a config."""

from dataclasses import dataclass
from typing import Literal

from megarl.config.sections.setting import setting


@dataclass
class CurriculumConfig:
    """These settings choose problems by how the policy has done on them. See [Tasks](tasks.md#a-curriculum)."""

    skip: list[Literal["solved", "unsolved"]] = setting(
        [], "Leave out the problems whose episodes were all correct (`solved`), or all wrong (`unsolved`)."
    )
    patience: int = setting(
        1, "Count a problem as solved or unsolved after this many such groups in a row.", at_least=1
    )
    retry: float = setting(
        0.1,
        "Draw a problem that would be skipped with this probability, so that it can return.",
        at_least=0.001,
        at_most=1,
    )
    choose: str | None = setting(
        None, "Choose each step's problems with this function, as `file.py:name`. `null` goes through them in epochs."
    )

    @property
    def is_set(self) -> bool:
        return bool(self.skip or self.choose)
