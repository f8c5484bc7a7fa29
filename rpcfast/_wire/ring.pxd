cimport cython
from libc.stdint cimport uint64_t

cdef enum:
    RING_HEADER_BYTES = 256  # the two positions, far enough apart for any cache line
    DOORBELL_SLOTS = 63


@cython.final
cdef class Ring:
    cdef object memory
    cdef uint64_t* head
    cdef uint64_t* tail
    cdef char* data
    cdef readonly size_t capacity
    cdef readonly size_t largest
    cdef uint64_t position  # this side's own, which the other cannot damage
    cdef uint64_t other  # the other side's, when last read

    cdef char* reserve(self, size_t size) except? NULL
    cdef void publish(self, size_t size) noexcept
    cpdef bint has_unread(self) noexcept
    cdef const char* peek(self, size_t* size) except? NULL
    cdef void consume(self, size_t size) noexcept


@cython.final
cdef class Doorbell:
    cdef object memory
    cdef uint64_t* word
    cdef int sleepers

    cpdef bint ring(self, int slot) noexcept
    cdef bint has_rung(self) noexcept nogil
    cpdef uint64_t take(self) noexcept
    cpdef bint begin_sleep(self) noexcept
    cpdef void end_sleep(self) noexcept
