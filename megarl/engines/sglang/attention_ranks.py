"""Chooses the attention rank of each request, on a server with data-parallel attention.

Each rank has its own prefix cache, and SGLang would deal requests out in turn. A group's prompt would then be
prefilled on every rank, and an episode's history at almost every turn. The ranks also share one random seed, so
unseeded samples of one prompt could come out identical on two of them.
"""

import zlib
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_REMEMBERED_PROMPTS = 4096

type _PromptKey = tuple[int, int]  # A prompt's length and checksum. A collision would only cost a cache miss.


class AttentionRanks:
    """Sends a request to the rank of an earlier prompt that it starts with, and any other to the least busy rank."""

    def __init__(self, ranks: int) -> None:
        self._in_flight, self._prompts_given = [0] * ranks, [0] * ranks
        self._rank_of: dict[_PromptKey, int] = {}  # The least recently used comes first.
        self._lengths = Counter[int]()  # Of those prompts.

    @contextmanager
    def route(self, prompt_ids: list[int], starts_group: bool = False) -> Iterator[int | None]:
        """Yield the rank for a request that is in flight within the block, or None if there is only one.

        With `starts_group`, a prompt that an earlier group also had is placed anew.
        """
        if len(self._in_flight) == 1:
            yield None
            return
        tokens = memoryview(array("i", prompt_ids))
        whole = len(tokens), zlib.crc32(tokens)
        if starts_group and whole in self._rank_of:
            self._forget(whole)
        key = self._longest_known_prefix(tokens) or whole
        rank = self._forget(key) if key in self._rank_of else self._least_busy()
        self._remember(key, rank)
        self._in_flight[rank] += 1
        try:
            yield rank
        finally:
            self._in_flight[rank] -= 1

    def _longest_known_prefix(self, tokens: memoryview) -> _PromptKey | None:
        found, start, checksum = None, 0, 0
        for length in sorted(length for length in self._lengths if length <= len(tokens)):
            start, checksum = length, zlib.crc32(tokens[start:length], checksum)
            if (length, checksum) in self._rank_of:
                found = length, checksum
        return found

    def _least_busy(self) -> int:
        """Choose a rank for a new prompt. Ties go round, since episodes that wait for tools have nothing in flight."""
        rank = min(range(len(self._in_flight)), key=lambda n: (self._in_flight[n], self._prompts_given[n]))
        self._prompts_given[rank] += 1
        return rank

    def _remember(self, key: _PromptKey, rank: int) -> None:
        self._rank_of[key] = rank
        self._lengths[key[0]] += 1
        if len(self._rank_of) > _REMEMBERED_PROMPTS:
            self._forget(next(iter(self._rank_of)))

    def _forget(self, key: _PromptKey) -> int:
        self._lengths[key[0]] -= 1
        if not self._lengths[key[0]]:
            del self._lengths[key[0]]
        return self._rank_of.pop(key)
