cimport cython
from libc.stdint cimport uint64_t

from rpcfast._transport.polling.affinity cimport Cores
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


cdef enum:
    NO_BURST = -1
    ANY_CORE = -2


@cython.final
cdef class Placement:
    cdef public int io_thread
    cdef double polled_at
    cdef int score
    cdef int core  # the one that the I/O thread is kept off, or NO_BURST, or ANY_CORE
    cdef int is_setting_up
    cdef double set_up_at
    cdef Cores io_cores
    cdef double pinned_at  # when the I/O thread was first kept off a core, in this burst
    cdef double pin_after
    cdef double pin_pause
    cdef unsigned int polls
    cdef double moved_at
    cdef unsigned int shared_polls  # in a row

    cdef void note_ring_poll(self, double time, bint shares_core) noexcept nogil
    cdef void note_poll(self, double time, bint may_move) noexcept nogil
    cdef void check_burst(self, double time) noexcept nogil
    cdef void end_burst(self) noexcept nogil
    cdef void set_up_io_thread(self, int core) noexcept nogil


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
