from rpcfast._transport.loop cimport Loop
from rpcfast._transport.message cimport Message
from rpcfast._rpc.counters cimport Counters
from rpcfast._rpc.packing cimport Packer
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.targets cimport Target
from rpcfast._rpc.start_order cimport StartOrder


cdef class Callee:
    cdef Loop loop
    cdef Packer packer
    cdef dict plugins
    cdef object run_coroutine
    cdef StartOrder start_order
    cdef dict targets
    cdef Target unnamed
    cdef Counters counts
    cdef readonly unsigned long long served
    cdef readonly unsigned long long failed

    cdef int request_arrived(self, Peer peer, Message message) except -1
    cdef int request_completed(self, Message message) except -1
    cdef int cancel(self, Peer peer, object call_id) except -1
    cdef Target target_named(self, bytes name)
