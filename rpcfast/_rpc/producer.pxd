from rpcfast._runtime.future cimport Future
from rpcfast._rpc.continuation cimport CalleeState, Continuation
from rpcfast._rpc.packing cimport Payload
from rpcfast._rpc.plugins cimport CallInfo


cdef class Producer(Continuation):
    cdef object source
    cdef long long credit
    cdef Py_ssize_t most_buffered
    cdef list buffer
    cdef size_t buffered_bytes
    cdef double stepped_at
    cdef bint is_idle
    cdef bint is_sending
    cdef bint has_flush_task

    cdef int add_credit(self, unsigned int count) except -1
    cdef int emit(self, object item) except -1
    cdef int flush(self) except -1
    cdef int send(self, int kind, int flags, bytes meta, list parts) except -1
    cdef int start(self) except -1


cdef Producer producer_of(CalleeState callee, CallInfo info, object source, long long ahead)
