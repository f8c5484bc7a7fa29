"""What `rpcfast run` and its ranks tell each other, in a file that they all inherit.

It has two bytes for each rank. The launcher sets the first when the rank has ended for good, so a
rank that is missing from the group, and has not ended, is coming back. The rank says in the second
that its group lacks a member, or that it was the first to leave, so the launcher can tell a failure
from its consequences.
"""

import os

from rpcfast._runtime.files import anonymous_file

_VARIABLE = "RPCFAST_RUN_STATE"
_WHOLE, _MISSES_A_MEMBER, _LEFT_FIRST = b"\0", b"\1", b"\2"


class RunState:
    """The launcher's side."""

    def __init__(self, ranks: int, restarts: int) -> None:
        self.descriptor = anonymous_file("rpcfast-run", 2 * ranks)
        inode = os.fstat(self.descriptor).st_ino
        self.variables = {_VARIABLE: f"{self.descriptor}:{inode}:{restarts}"}

    def mark_started(self, rank: int) -> None:
        os.pwrite(self.descriptor, b"\0\0", 2 * rank)

    def mark_ended(self, rank: int) -> None:
        os.pwrite(self.descriptor, b"\1", 2 * rank)

    def missed_a_member(self, rank: int) -> bool:
        return os.pread(self.descriptor, 1, 2 * rank + 1) == _MISSES_A_MEMBER

    def left_first(self, rank: int) -> bool:
        return os.pread(self.descriptor, 1, 2 * rank + 1) == _LEFT_FIRST

    def close(self) -> None:
        os.close(self.descriptor)


def _find(world_size: int | None) -> tuple[int, int] | None:
    """The descriptor and the limit on restarts, if `rpcfast run` started a group of this size."""
    try:
        descriptor, inode, restarts = map(int, os.environ.get(_VARIABLE, "").split(":"))
        status = os.fstat(descriptor)
    except (OSError, ValueError):  # a rank's children inherit the variable without the file
        return None
    is_ours = (status.st_ino, status.st_size // 2) == (inode, world_size)
    return (descriptor, restarts) if is_ours else None


def unfinished_ranks(world_size: int | None) -> set[int] | None:
    """The ranks that run or will. None unless the launcher restarts ranks."""
    found = _find(world_size)
    if not (world_size and found and found[1]):
        return None
    flags = os.pread(found[0], 2 * world_size, 0)[::2]
    return {rank for rank, ended in enumerate(flags) if not ended}


def note_members(rank: int, members: int, world_size: int | None) -> None:
    """A rank calls this when its group changes."""
    if world_size and rank < world_size and (found := _find(world_size)):
        os.pwrite(found[0], _MISSES_A_MEMBER if members < world_size else _WHOLE, 2 * rank + 1)


def note_leaving(rank: int, members: int, world_size: int | None) -> None:
    """A rank calls this when it exits from a group that still needs it."""
    if members == world_size and rank < members and (found := _find(world_size)):
        os.pwrite(found[0], _LEFT_FIRST, 2 * rank + 1)
