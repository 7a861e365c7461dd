"""What an environment is given, and what it gives back."""

from typing import Protocol

from megarl.records import Group, Ints, Row, Sampling, Task


class Sampler(Protocol):
    """The policy as an environment sees it: token ids in, token ids out."""

    async def prefill(self, prompt_ids: Ints) -> None:
        """Announce a prompt that several samples will share, so that it is computed once."""

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row: ...


class Environment(Protocol):
    async def run(self, task: Task, sampler: Sampler) -> list[Group]:
        """Play and score the task's episodes. Its own group comes first; further groups may follow."""
