"""Makes users' text safe for a terminal, a label or a line of a file, and writes files whole."""

import collections
import contextlib
import os
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rpcfast.profiler._timelines import Timeline


def printable(text: str) -> str:
    """Control characters, line breaks and lone surrogates become escapes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], what: str) -> Iterator[IO[str]]:
    """Open a UTF-8 file, gzipped if it ends in .gz, that replaces `path` only when it is whole."""
    import gzip

    path = os.fsdecode(path)
    opener: Any = gzip.open if path.endswith(".gz") else open
    # UTF-8 cannot hold a lone surrogate. Its escape is the one that JSON uses too.
    text = {"encoding": "utf-8", "errors": "backslashreplace"}
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device is not replaced
        with opener(path, "wt", **text) as file:
            yield file
        return
    target = os.path.realpath(path)
    if not os.path.isdir(os.path.dirname(target)):
        raise FileNotFoundError(f"There is no folder to hold the {what} {path!r}")
    draft = os.path.join(os.path.dirname(target), f".{what}-{os.urandom(6).hex()}")
    try:
        with opener(draft, "xt", **text) as file:
            yield file
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def write_stacks(path: str | os.PathLike[str], timelines: "list[Timeline]") -> None:
    counts: collections.Counter[str] = collections.Counter()
    for timeline in timelines:
        for stack, count in timeline.stacks.items():
            # The format has no escape for its separator.
            frames = (printable(each).replace(";", r"\x3b") for each in (timeline.worker, *stack))
            counts[";".join(frames)] += count
    with replacing(path, "stacks") as file:
        file.writelines(f"{stack} {count}\n" for stack, count in sorted(counts.items()))
