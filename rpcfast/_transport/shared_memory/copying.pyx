"""Large copies: without the GIL, and on several cores, since one core cannot fill the bus.

They are the one place where a thread that reads frames lets go of the GIL, so its pause of the
cycle collector is kept here: other threads must never find the collector paused.
"""

from cpython.version cimport PY_VERSION_HEX
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from rpcfast._runtime.clock cimport now
from rpcfast._transport.tuning cimport (
    COPY_THREAD_BYTES,
    COPY_THREADS,
    COPY_WITHOUT_GIL_BYTES,
    GIL_TURN_TIME,
)

import os


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t* thread, void* attributes, void* (*run)(void*) noexcept nogil,
                       void* argument)
    int pthread_join(pthread_t thread, void** result)

cdef extern from "Python.h":
    bint PyGC_Disable()
    bint PyGC_Enable()

cdef struct Piece:
    char* target
    const char* source
    size_t size

cdef size_t cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
cdef double keep_gil_until = 0
cdef bint has_paused_collector = False
cdef bint heap_is_warm = False
cdef void* (*allocate)(size_t) noexcept nogil


cdef void* copy_piece(void* piece) noexcept nogil:
    return memcpy((<Piece*>piece).target, (<Piece*>piece).source, (<Piece*>piece).size)


cdef void copy_in_parallel(char* target, const char* source, size_t size) noexcept nogil:
    cdef pthread_t threads[COPY_THREADS]
    cdef Piece pieces[COPY_THREADS]
    cdef size_t count = min(size // COPY_THREAD_BYTES, cores, <size_t>COPY_THREADS)
    cdef size_t started = 0, i
    while started + 1 < count:
        pieces[started] = Piece(target, source, size // (count - started) // 4096 * 4096)
        if pthread_create(&threads[started], NULL, copy_piece, &pieces[started]):
            break
        target += pieces[started].size
        source += pieces[started].size
        size -= pieces[started].size
        started += 1
    memcpy(target, source, size)
    for i in range(started):
        pthread_join(threads[i], NULL)


cdef bint pause_collector() noexcept:
    """Python 3.11 collects garbage inside any allocation, and a finalizer that waited for a reply
    there would stop the loop for good. Later versions collect only while Python code runs."""
    global has_paused_collector
    if PY_VERSION_HEX >= 0x030C0000 or not PyGC_Disable():
        return False
    has_paused_collector = True
    return True


cdef bint resume_collector() noexcept:
    global has_paused_collector
    if not has_paused_collector:
        return False
    has_paused_collector = False
    PyGC_Enable()
    return True


cdef void copy(char* target, const char* source, size_t size) noexcept:
    global keep_gil_until
    cdef double copied
    cdef bint was_paused
    if size >= COPY_WITHOUT_GIL_BYTES and (size > COPY_THREAD_BYTES or now() > keep_gil_until):
        was_paused = resume_collector()
        with nogil:
            copy_in_parallel(target, source, size)
            copied = now()
        if was_paused:
            pause_collector()
        if now() - copied > GIL_TURN_TIME / 2e6:
            # Busy Python code kept the GIL for a whole turn. Paying that for each chunk would
            # starve the transfer, so take a turn of our own.
            keep_gil_until = now() + GIL_TURN_TIME / 1e6
    elif size:
        memcpy(target, source, size)


cdef void keep_heap_warm() noexcept:
    """Stop glibc from handing each chunk's pages back to the kernel, to fault them in again.

    It keeps twice the largest block that was ever freed, as it would after any 8 MiB array. This
    takes a 64 MB transfer over TCP from 56 ms to 32.
    """
    global heap_is_warm
    if not heap_is_warm:
        heap_is_warm = True
        free(allocate(8 << 20))


allocate = malloc  # through a variable, or the compiler would drop a block that nobody uses
