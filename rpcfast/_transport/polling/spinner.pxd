cimport cython
from libc.stdint cimport uint64_t

from rpcfast._transport.polling.placement cimport Placement
from rpcfast._wire.ring cimport Doorbell

# Names one turn at the loop's role.
ctypedef uint64_t Token

cdef enum:
    # The low bit of a token tells which kind of thread holds it.
    POOL_THREAD = 0
    WAITING_THREAD = 1

cdef enum:
    # How a wait ended.
    TIMED_OUT = 0
    WOKEN = 1
    SOCKET_READABLE = 2

cdef struct Patience:
    int credit
    int skipped


@cython.final
cdef class Spinner:
    cdef int signal_fd
    cdef Doorbell doorbell
    cdef readonly Placement placement
    cdef bint is_enabled
    cdef bint has_quota
    cdef bint shares_core
    cdef int crowded_time
    cdef Patience patience[2]  # by kind of thread
    cdef double calm_until
    cdef double calm_seconds

    cdef bint may_spin(self, Token token, double time, bint by_ring) noexcept
    cdef int spin(self, Token* driver, Token token, int* state, bint by_ring) noexcept nogil
