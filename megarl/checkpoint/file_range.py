"""Reading one of the archives that a checkpoint's shard holds end to end, as if it were a file."""

import io
import os
from typing import Any


class FileRange(io.RawIOBase):
    """A read-only file object over a byte range of an open file."""

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self._descriptor, self._start, self._length, self._position = descriptor, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._length)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(self._length - self._position, 0)]
        count = os.preadv(self._descriptor, [wanted], self._start + self._position)
        self._position += count
        return count
