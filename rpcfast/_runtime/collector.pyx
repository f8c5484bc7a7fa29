"""Keeps the cycle collector, and so users' finalizers, off a thread that must never block.

Python collects on whichever thread allocates, and has no switch for one thread. So the first
threshold is out of reach for as long as that thread is awake. Unlike `gc.disable`, this can tell
its own setting from one that the user makes meanwhile. Each change runs no Python code.
"""

cimport cython
from libc.stdlib cimport calloc, free

from rpcfast._runtime.tuning cimport CONTROL_GARBAGE

import _thread
import gc
import os


cdef extern from "Python.h":
    bint PyGC_Disable()
    bint PyGC_Enable()

cdef extern from "poll.h" nogil:
    cdef struct pollfd:
        int fd
        short events
    int poll(pollfd* fds, unsigned long count, int milliseconds)
    short POLLIN

cdef enum:
    OUT_OF_REACH = 9999991  # and a number that no user would choose

cdef long usual = 700
cdef int pauses = 0
cdef bint is_helping = False


@cython.final
cdef class CollectorPause:
    """For one thread, which calls `hold` first and `release` last."""

    cpdef hold(self):
        global pauses, usual
        cdef bint enabled = PyGC_Disable()
        try:
            pauses += 1
            if (threshold := gc.get_threshold()[0]) != OUT_OF_REACH:
                usual = threshold
                gc.set_threshold(OUT_OF_REACH)
        finally:
            if enabled:
                PyGC_Enable()

    cpdef release(self):
        global pauses, is_helping
        cdef bint enabled = PyGC_Disable()
        try:
            pauses -= 1
            if pauses or gc.get_threshold()[0] != OUT_OF_REACH:
                return
            gc.set_threshold(usual)
            # On an idle worker no other thread allocates, and garbage would pile up.
            if enabled and usual and not is_helping and gc.get_count()[0] > usual + CONTROL_GARBAGE:
                is_helping = start_collection()
        finally:
            if enabled:
                PyGC_Enable()

    def sleep(self, list descriptors not None, int milliseconds):
        """Let other threads collect, until a descriptor is readable or the time is up."""
        cdef size_t count = len(descriptors), index
        cdef pollfd* fds = <pollfd*>calloc(count, sizeof(pollfd))
        if fds == NULL:
            raise MemoryError()
        try:
            for index in range(count):
                fds[index].fd, fds[index].events = descriptors[index], POLLIN
            self.release()
            with nogil:
                poll(fds, count, milliseconds)
            self.hold()
        finally:
            free(fds)


cdef bint start_collection() except -1:
    try:
        _thread.start_new_thread(_collect, ())
    except RuntimeError:  # no thread is to be had now, and the next sleep tries again
        return False
    return True


def _collect():
    global is_helping
    try:
        gc.collect(1)
    finally:
        is_helping = False


def _end_pauses():
    """In a forked child, where the threads that would end them do not exist."""
    global pauses, is_helping
    pauses, is_helping = 0, False
    if gc.get_threshold()[0] == OUT_OF_REACH:
        gc.set_threshold(usual)


os.register_at_fork(after_in_child=_end_pauses)
