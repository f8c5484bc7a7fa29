from rpcfast._runtime.future cimport Future
from rpcfast._runtime.thread_pool cimport Pool
from rpcfast._rpc.plugins cimport CallInfo
from rpcfast._rpc.turns cimport Turns


cdef class Slot(Turns):
    cdef readonly Future future
    cdef readonly bint is_claimed  # whether the request that creates the value has arrived
    cdef readonly str maker  # the name of the function that made the value
    cdef CallInfo creator  # that request, until it has settled the value
    cdef Pool pool
    cdef object entry
    cdef object __weakref__

    cpdef object settle(self, value, error, CallInfo call=*)


cdef class SlotTable:
    cdef Pool pool
    cdef dict entries

    cpdef Slot get(self, ref, bint claim=*)
