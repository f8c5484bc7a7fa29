cimport cython
from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    # What a frame is to its receiver.
    NEXT = 0
    STALE = 1
    EARLY = 2


cdef class Retained:
    cdef Retained next
    cdef readonly uint64_t sequence
    cdef readonly size_t size
    cdef double sent_at
    cdef uint64_t delivered_before


@cython.final
cdef class Session:
    cdef readonly uint64_t sent
    cdef readonly uint64_t acknowledged
    cdef readonly uint64_t received
    cdef readonly uint32_t peer_epoch
    cdef readonly Retained oldest
    cdef Retained newest
    cdef readonly size_t retained_bytes
    cdef readonly size_t window
    cdef readonly size_t chunk_bytes
    cdef uint64_t delivered
    cdef double least_delay

    cpdef uint64_t number(self) noexcept
    cpdef int retain(self, Retained frame, uint64_t sequence, size_t size, double time) except -1
    cpdef int acknowledge(self, uint64_t sequence, double time) except -1
    cdef void measure(self, Retained frame, double time) noexcept
    cpdef bint admits(self, uint32_t epoch) noexcept
    cpdef int classify(self, uint64_t sequence) noexcept
    cpdef void accept(self) noexcept
