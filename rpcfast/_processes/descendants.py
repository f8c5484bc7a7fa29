"""Kills what a child started, where the child has no process group of its own.

Such a child stays in its parent's group, as those of `multiprocessing` do, so that Ctrl-C and
Ctrl-Z reach it and it can use the terminal. Its descendants are known by a variable that they
inherit, which still holds when a crash has made them orphans.
"""

import contextlib
import os

VARIABLE = "RPCFAST_CHILD_ID"


def kill_descendants(child_id: str) -> None:
    """As when a group is killed, a process that has left the group on purpose is spared."""
    import psutil  # slow to import, and a clean exit never needs it

    def is_near(pid: int) -> bool:
        return pid != os.getpid() and os.getpgid(pid) == os.getpgrp()

    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):  # it has gone, or is another user's
            if (
                is_near(pid)
                and (process := psutil.Process(pid)).environ().get(VARIABLE) == child_id
            ):
                found |= {process, *process.children(recursive=True)}
    for process in found:
        with contextlib.suppress(OSError, psutil.Error):
            if is_near(process.pid):
                process.kill()
