from rpcfast._runtime.future cimport Future
from rpcfast._runtime.thread_pool cimport Pool
from rpcfast._rpc.caller cimport Caller
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport CallInfo, Interceptor, Plugin
from rpcfast._runtime.pinning cimport PinnedValue, Turns
from rpcfast._rref.outbox cimport Outbox

cdef enum:
    FETCH, APPLY, METHOD


cdef class Slot(Turns):
    cdef readonly Future future
    cdef readonly bint is_claimed  # whether the request that creates the value has arrived
    cdef readonly str maker  # the name of the function that made the value
    cdef CallInfo creator  # that request, until it has settled the value
    cdef PinnedValue pinned  # for a one_at_a_time value
    cdef Pool pool
    cdef object entry
    cdef object __weakref__

    cpdef object settle(self, value, error, CallInfo call=*)
    cdef int hand_over_queue(self) except -1


cdef class SlotTable:
    cdef Pool pool
    cdef dict entries

    cpdef Slot get(self, ref, bint claim=*)


cdef class RegistryState:
    cdef readonly object agent
    cdef readonly Peer own
    cdef readonly object uid
    cdef readonly Outbox outbox
    cdef readonly SlotTable slots
    cdef readonly set dead
    cdef public bint closed
    cdef Caller caller
    cdef unsigned long long numbers

    cpdef int check_open(self) except -1
    cpdef object next_number(self)
    cpdef Slot slot(self, ref)


cdef class ServingPlugin(Plugin):
    cdef readonly RegistryState registry


cdef Interceptor asking(RegistryState registry, subject, tuple data)
