from rpcfast._code.references cimport Receivers
from rpcfast._runtime.future cimport Future
from rpcfast._transport.link cimport Link
from rpcfast._transport.message cimport Message


cdef class Account:
    cdef size_t total
    cdef size_t small


cdef class Epoch:
    cdef Message message
    cdef Epoch before
    cdef readonly list kept
    cdef readonly Future applied
    cdef readonly bint is_applied


cdef class ExchangeState:
    cdef readonly dict sent
    cdef public object catalog_sent
    cdef readonly dict uses
    cdef public object catalog
    cdef public bint is_parents
    cdef public set required
    cdef public long long required_at


cdef class Peer:
    cdef readonly Link link
    cdef readonly object info
    cdef readonly str name
    cdef readonly int rank
    cdef readonly object uid
    cdef readonly str lost_because
    cdef bint is_cut_off
    cdef public bint leaving
    cdef readonly set manifest  # the digests of its definitions; None if it runs another Python
    cdef public Receivers receivers  # None if it is sent the same code as any other
    cdef public ExchangeState exchange  # once there has been code
    cdef public Epoch epoch
    cdef readonly list deliveries  # the epochs that have yet to be applied
    cdef readonly unsigned long long messages_sent
    cdef readonly unsigned long long messages_received
    cdef readonly long awaited
    cdef readonly long busy
    cdef Account outer_account
    cdef dict nested_accounts
    cdef Future room
    cdef dict requests
    cdef dict unstarted

    cdef Account account(self, unsigned int depth)
    cdef bint has_room(self, unsigned int depth, size_t size, size_t window) except -1
    cdef int charge(self, unsigned int depth, long long size) except -1
    cpdef object lost_error(self, str what=*)
