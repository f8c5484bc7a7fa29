cimport cython
from libc.stdint cimport int64_t

from rpcfast._observe.record cimport Record, Sink
from rpcfast.profiler._buffer cimport Buffer
from rpcfast.profiler._counters cimport Totals


cdef class Store(Sink):
    cdef readonly Buffer buffer
    cdef readonly list torch_ops
    cdef readonly int64_t held
    cdef readonly int64_t dropped
    cdef int64_t limit
    cdef unsigned long tapped_thread
    cdef set tapped_threads

    cdef bytes pack(self)


@cython.final
cdef class Recorder(Store):
    cdef readonly Totals totals
    cdef object fold_reply
    cdef public int node
    cdef public str worker
    cdef object __weakref__
