from rpcfast._rpc.caller cimport Caller
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport Interceptor, Plugin
from rpcfast._rref.outbox cimport Outbox
from rpcfast._rref.slot cimport Slot, SlotTable

cdef enum:
    FETCH, APPLY, METHOD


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
