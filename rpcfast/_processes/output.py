"""Where a child's output goes. A sink is called with each piece, and with b"" at its end."""

import codecs
import io
import logging
import sys
from collections.abc import Callable

from rpcfast._processes import tuning

log = logging.getLogger("rpcfast")
Sink = Callable[[bytes], object]


class Lines:
    """A sink that passes on whole lines, so that those of several children do not mix."""

    def __init__(self, write: Callable[[list[bytes]], object]) -> None:
        self._write, self._rest = write, b""

    def __call__(self, data: bytes) -> None:
        lines = (self._rest + data).splitlines(keepends=True)
        # A lone CR ends a line of a progress bar, but the last one may be half of a CRLF.
        whole = not data or lines[-1].endswith(b"\n") or len(lines[-1]) > tuning.LONGEST_LINE
        self._rest = b"" if whole else lines.pop()
        if lines:
            self._write(lines)


class StandardStream:
    """A sink that writes to whatever `sys.stdout` or `sys.stderr` is now, such as a cell's."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def __call__(self, data: bytes) -> None:
        target, text = getattr(sys, self._name), self._decoder.decode(data)
        if target is None or not text:
            return
        encoding = getattr(target, "encoding", None) or "utf-8"
        try:
            target.write(text.encode(encoding, "backslashreplace").decode(encoding))
            target.flush()
        except (OSError, ValueError) as error:  # read on, or the child would block
            log.debug("Cannot copy a worker's %s: %r", self._name, error)


def sink_unless_inherited(name: str) -> Sink | None:
    """A notebook's streams are Python objects, which a child cannot inherit."""
    stream = getattr(sys, name)
    if not isinstance(stream, io.TextIOWrapper):
        return None if stream is None else StandardStream(name)
    try:
        stream.fileno()
    except (OSError, ValueError):
        return StandardStream(name)
    return None
