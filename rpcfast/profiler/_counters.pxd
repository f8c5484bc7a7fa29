cimport cython
from libc.stdint cimport int64_t

from rpcfast.profiler._buffer cimport Breakdown


@cython.final
cdef class Counters:
    cdef int64_t count
    cdef int64_t total_ns
    cdef int64_t self_ns
    cdef int64_t least
    cdef int64_t most
    cdef int64_t memory
    cdef int64_t self_memory
    cdef int64_t request_bytes
    cdef int64_t reply_bytes
    cdef int64_t errors
    cdef double flops
    cdef Breakdown parts
    cdef int64_t* cells
    cdef Py_ssize_t room
    cdef public object node
    cdef public bint is_remote

    cdef int add(self, int64_t span, int64_t self_ns, tuple detail) except -1


@cython.final
cdef class Totals:
    cdef readonly dict counters_by_key
    cdef Py_ssize_t limit

    cdef Counters counters_for(self, key, node, bint is_remote)
