from rpcfast._runtime.future cimport Future
from rpcfast._transport.loop cimport Loop
from rpcfast._transport.message cimport Message, Transfer
from rpcfast._rpc.packing cimport Packer, Payload
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport Interceptor, CallInfo

cdef class Caller


cdef class Call(Future):
    cdef Caller caller
    cdef CallInfo info
    cdef CallInfo parent
    cdef object id
    cdef unsigned int depth
    cdef size_t charge
    cdef double timeout
    cdef double deadline
    cdef bint ended
    cdef bint is_waited_for
    cdef bint withdrawn
    cdef Transfer transfer
    cdef Future verdict

    cdef int end(self, object value, object error, dict meta) except -1
    cdef int give_up(self, object error) except -1


cdef class Caller:
    cdef Loop loop
    cdef Packer packer
    cdef object control
    cdef list followers
    cdef dict pending
    cdef dict targets
    cdef unsigned long long last_id
    cdef size_t window
    cdef public double default_timeout
    cdef double next_sweep
    cdef public object never_waits

    cpdef object call(self, Peer peer, str mode, function, args, kwargs, timeout,
                      Interceptor interceptor=*, str label=*, bint ordered=*)
    cpdef object call_sync(self, Peer peer, function, args, kwargs, timeout)
    cdef Call start(self, Peer peer, str mode, function, args, kwargs, timeout,
                    Interceptor interceptor, str label, bint ordered, bint waited_for)
    cdef int transmit(self, Call call, tuple args, dict kwargs, bint ordered,
                      bint waited_for) except -1
    cdef bytes target_of(self, Peer peer, object function)
    cdef int wait_for_room(self, Call call) except -1
    cdef int release(self, Call call) except -1
    cdef int reply_arrived(self, Peer peer, Message message) except -1
    cdef int too_late(self, Peer peer, object call_id) except -1
    cdef int end_later(self, Call call, object error) except -1
