"""Escaping text from files, rewards, tools and models, so that printing it cannot control the terminal."""

import io
import re
import sys

_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f"  # All but tab and line feed.
_REORDERING = r"\u202a-\u202e\u2066-\u2069"  # They make a line read in another order than it is written.
_SURROGATES = r"\ud800-\udfff"  # No stream can encode them.
_UNPRINTABLE = re.compile(f"[{_CONTROLS}{_REORDERING}{_SURROGATES}]")
_streams: list[io.TextIOWrapper] = []  # Kept alive, since collecting one would close the buffer that they share.


def printable(text: object) -> str:
    r"""Return `text` with each control character spelled out as Python does, such as `\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


class _PrintableStream(io.TextIOWrapper):
    def write(self, text: str, /) -> int:
        super().write(printable(text))
        return len(text)


def make_output_printable() -> None:
    """Apply `printable` to everything that this process prints from now on. Processes that run users' code call it."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        stream.flush()
        replacement = _PrintableStream(stream.buffer, stream.encoding, "backslashreplace", line_buffering=True)
        _streams.extend([stream, replacement])
        setattr(sys, name, replacement)
        setattr(sys, f"__{name}__", replacement)  # Code that captures output restores the stream from here.
