cimport cython

from rpcfast._transport.polling.affinity cimport Cores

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

    cdef void note_poll(self, double time, bint may_move) noexcept nogil
    cdef void check_burst(self, double time) noexcept nogil
    cdef void end_burst(self) noexcept nogil
    cdef void set_up_io_thread(self, int core) noexcept nogil
