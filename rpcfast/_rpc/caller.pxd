from rpcfast._runtime.future cimport Future
from rpcfast._transport.link cimport Fanout
from rpcfast._transport.message cimport Message
from rpcfast._rpc.call cimport Call, CallTable, HeldCalls
from rpcfast._rpc.packing cimport Payload
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport Interceptor

cdef class Backlog


cdef class Caller(CallTable):
    cdef list followers
    cdef unsigned long long last_id
    cdef public double default_timeout
    cdef dict backlogs  # by peer, series and depth

    cpdef object call(self, Peer peer, str mode, function, args, kwargs, timeout,
                      Interceptor interceptor=*, str label=*, bint ordered=*)
    cpdef object call_sync(self, Peer peer, function, args, kwargs, timeout)
    cpdef object stream(self, Peer peer, function, args, kwargs, timeout, ahead,
                        Interceptor interceptor=*, str label=*)
    cdef int start(self, Call call, Peer peer, str mode, function, args, kwargs, timeout,
                   Interceptor interceptor, str label, bint ordered) except -1
    cdef double seconds_for(self, timeout) except -1
    cdef int prepare(self, Call call, Peer peer, str mode, function, tuple args, dict kwargs,
                     Interceptor interceptor) except -1
    cdef int transmit(self, Call call, Payload payload, bytes target, bint ordered,
                      Fanout fanout) except -1
    cdef int send(self, Call call, Payload payload, bytes target, Fanout fanout) except -1
    cdef int abandon(self, Call call, object error) except -1
    cdef int wait_for_room(self, Call call, size_t charge, Backlog backlog) except -1
    cdef int hold_back(self, Call call, Payload payload, bytes target) except -1
    cdef Call pending_call(self, Peer peer, Message message)
    cdef int reply_arrived(self, Peer peer, Message message) except -1


cdef class Backlog(HeldCalls):
    cdef Caller caller
    cdef tuple key
    cdef Future emptied
