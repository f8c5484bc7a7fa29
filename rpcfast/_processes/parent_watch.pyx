"""Ends this process when its parent has gone, even if Python code holds the GIL for good."""

from libc.signal cimport SIGKILL
from posix.signal cimport kill
from posix.unistd cimport getpid, getppid, usleep


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass

    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)


cdef void* kill_soon(void* _) noexcept nogil:
    usleep(500_000)
    kill(getpid(), SIGKILL)
    return NULL


def wait_until_orphaned(int parent):
    """From then on this process has half a second, in which an idle worker shuts down by itself."""
    cdef pthread_t killer
    with nogil:
        while getppid() == parent:
            usleep(100_000)
        if pthread_create(&killer, NULL, kill_soon, NULL):
            kill_soon(NULL)
