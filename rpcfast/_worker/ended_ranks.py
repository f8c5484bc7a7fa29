"""Tells the ranks of `rpcfast run --restarts` which of them have ended for good.

A rank that is missing from the group, and is not among those, is coming back. The launcher keeps a
byte for each rank in a file that they all inherit.
"""

import os

from rpcfast._runtime.files import anonymous_file

_VARIABLE = "RPCFAST_RUN_STATE"


class RunState:
    """The launcher's side."""

    def __init__(self, ranks: int) -> None:
        self.descriptor = anonymous_file("rpcfast-run", ranks)
        self.variables = {_VARIABLE: f"{self.descriptor}:{os.fstat(self.descriptor).st_ino}"}

    def mark_ended(self, rank: int) -> None:
        os.pwrite(self.descriptor, b"\1", rank)

    def close(self) -> None:
        os.close(self.descriptor)


def unfinished_ranks(world_size: int | None) -> set[int] | None:
    """The ranks that run or will. None unless such a launcher started a group of this size."""
    try:
        descriptor, inode = map(int, os.environ.get(_VARIABLE, "").split(":"))
        status = os.fstat(descriptor)
    except (OSError, ValueError):  # a rank's children inherit the variable without the file
        return None
    if (status.st_ino, status.st_size) != (inode, world_size):
        return None
    return {rank for rank, ended in enumerate(os.pread(descriptor, status.st_size, 0)) if not ended}
