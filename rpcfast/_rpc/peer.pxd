from rpcfast._future cimport Future
from rpcfast._net.link cimport Link


cdef class Peer:
    cdef readonly Link link
    cdef readonly object info
    cdef readonly str name
    cdef readonly int rank
    cdef readonly object uid
    cdef readonly str lost_because
    cdef public bint leaving
    cdef public object known_definitions
    cdef readonly unsigned long long requests_sent
    cdef readonly unsigned long long requests_received
    cdef readonly long awaited
    cdef readonly long busy
    cdef size_t outer_bytes
    cdef dict nested_bytes
    cdef Future room
    cdef dict requests
    cdef dict unstarted

    cdef size_t in_flight(self, unsigned int depth) noexcept
    cdef int charge(self, unsigned int depth, long long size) except -1
    cpdef object lost_error(self, str what=*)
