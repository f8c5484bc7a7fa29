from rpcfast._transport.polling cimport Token
from rpcfast._transport.scheduler cimport Cores


cdef enum:
    # The low bit of a token tells which kind of thread holds it.
    POOL_THREAD = 0
    WAITING_THREAD = 1

cdef enum:
    NO_RALLY = -1

cdef struct Patience:
    int credit
    int skipped


cdef class Spinner:
    cdef int signal_fd
    cdef public int io_thread
    cdef Patience patience[2]  # by kind of thread
    cdef double calm_until
    cdef double calm_seconds
    cdef double spun_at
    cdef int rally
    cdef int rally_core  # the one that the I/O thread is kept off, or NO_RALLY, or ANY_CORE
    cdef int is_setting_up
    cdef double set_up_at
    cdef Cores io_cores
    cdef double parted_at  # when the I/O thread was first kept off a core, in this rally
    cdef double part_after
    cdef double part_pause
    cdef unsigned int spins
    cdef double changed_at

    cdef bint may_spin(self, Token token, double time) noexcept
    cdef bint spin(self, Token* driver, Token token, int* state) noexcept nogil
    cdef void give_way(self, Token token, double time) noexcept nogil
    cdef void avoid_other_spinners(self, double time) noexcept nogil
    cdef void score_rally(self, double time) noexcept nogil
    cdef void check_rally(self, double time) noexcept nogil
    cdef void end_rally(self) noexcept nogil
    cdef void set_up_io_thread(self, int core) noexcept nogil
