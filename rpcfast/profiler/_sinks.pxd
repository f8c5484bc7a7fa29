cimport cython
from libc.stdint cimport int64_t

from rpcfast._observe.record cimport Record, Sink
from rpcfast.profiler._buffer cimport Buffer

cdef enum:
    STACKS = 1 << 16  # among an observer's `wants`: sampled stacks


cdef class Store(Sink):
    cdef readonly Buffer buffer
    cdef readonly list torch_ops
    cdef public object samples
    cdef readonly int64_t held
    cdef readonly int64_t dropped
    cdef int64_t limit
    cdef unsigned long listened_thread
    cdef set listened_threads

    cdef int store(self, Record record) except -1
    cdef bytes pack(self)


@cython.final
cdef class Recorder(Store):
    cdef readonly object totals
    cdef object fold_reply
    cdef public int node
    cdef public str worker
    cdef object __weakref__
