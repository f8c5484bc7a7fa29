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
    # The last call of an `async def`, and whether it came right after one just like it.
    cdef Target async_target
    cdef Peer async_peer
    cdef bytes async_meta
    cdef double async_arrived
    cdef readonly bint is_in_async_run
    cdef Future asyncio_poll  # while the asyncio thread reads messages

    cdef int request_arrived(self, Peer peer, Message message) except -1
    cdef bint continues_async_run(self, Request request) except -1
    cdef int request_completed(self, Message message) except -1
    cdef int withdraw(self, Peer peer, object call_id, int kind) except -1
    cdef int dismiss(self, Request request) except -1
    cdef int stop(self, Request request) except -1
    cdef int credit_arrived(self, Peer peer, object call_id, unsigned int count) except -1
    cdef Target target_named(self, bytes name)
