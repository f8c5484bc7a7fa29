cimport cython
from libc.stdint cimport uint32_t, uint64_t

from rpcfast._transport.shared_memory.segments cimport Region, Segment
from rpcfast._wire.frames cimport RingOffer
from rpcfast._wire.ring cimport Doorbell, Ring


cdef class Recipient:
    cdef bytes take_frame(self, uint32_t epoch, const char* data, size_t size)
    cdef bint read_ring(self) except -1
    cdef bint has_unread(self) noexcept


@cython.final
cdef class Reader:
    cdef object socket
    cdef void* handle
    cdef int signal_fd
    cdef bint is_armed  # the socket was read to its end, so it will signal the next message
    cdef double armed_at
    cdef dict recipients
    cdef bytes last_sender
    cdef Recipient last_recipient
    cdef Segment doorbell_memory
    cdef Doorbell doorbell
    cdef Region wake_pipe
    cdef bint was_woken  # so the pipe has bytes
    cdef list slots
    cdef uint64_t ready  # the rings that may have frames, though their doorbell bits are clear
    cdef int last_slot
    cdef unsigned long long since_ring  # frames from the socket since the last one from a ring

    cdef void refresh(self, double time) noexcept
    cdef bint has_input(self) noexcept nogil
    cdef void empty_wake_pipe(self) noexcept
    cdef bint read_one(self) except -1
    cdef bint read_socket(self) except -1
    cdef bint read_rings(self) except -1
    cdef Segment open_ring(self, Recipient recipient, RingOffer* offer)
    cdef int close_ring(self, int slot) except -1
    cdef void mark_ready(self, int slot) noexcept
    cdef bint find_unread(self) except -1
