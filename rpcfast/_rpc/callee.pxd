from rpcfast._runtime.future cimport Future
from rpcfast._transport.message cimport Message
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.request cimport Request, RequestTable
from rpcfast._rpc.targets cimport Target


cdef class Callee(RequestTable):
    cdef dict targets
    cdef Target unnamed
    cdef bytes last_name
    cdef Target last_target
    cdef readonly unsigned long long interrupted
    # While a thread outside the pool waits on this future, it runs the requests with this meta.
    cdef Future awaiting
    cdef bytes awaited_meta
    cdef public object admits

    cdef int request_arrived(self, Peer peer, Message message) except -1
    cdef int request_completed(self, Message message) except -1
    cdef int withdraw(self, Peer peer, object call_id, int kind) except -1
    cdef int dismiss(self, Request request) except -1
    cdef int stop(self, Request request) except -1
    cdef int credit_arrived(self, Peer peer, object call_id, unsigned int count) except -1
    cdef Target target_named(self, bytes name)
