"""Ends this process when its parent has gone, even if Python code holds the GIL for good."""

from libc.signal cimport SIGKILL
from posix.signal cimport kill
from posix.unistd cimport getpid, getppid, usleep

import threading


def _watch(int parent):
    with nogil:
        while getppid() == parent:
            usleep(100_000)
        usleep(500_000)  # an idle worker uses this time to shut down by itself
        kill(getpid(), SIGKILL)


def die_with(int parent):
    name = "rpcfast-parent-watch"
    threading.Thread(target=_watch, args=(parent,), name=name, daemon=True).start()
