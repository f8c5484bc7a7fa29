from rpcfast._runtime.future cimport Future
from rpcfast._transport.link cimport Link


cdef class Account:
    cdef size_t total
    cdef size_t small


cdef class Peer:
    cdef readonly Link link
    cdef readonly object info
    cdef readonly str name
    cdef readonly int rank
    cdef readonly object uid
    cdef readonly str lost_because
    cdef bint is_cut_off
    cdef public bint leaving
    cdef public object known_definitions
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
