cimport cython
from libc.stdint cimport uint64_t

from rpcfast._transport.message cimport Message, Transfer
from rpcfast._transport.shared_memory.segments cimport Segment, SegmentPool
from rpcfast._transport.sequencer cimport Sequencer


@cython.final
cdef class Sharing:
    cdef Sequencer link
    cdef SegmentPool pool
    cdef double share_after
    cdef dict mappings

    cdef Segment write(self, list pieces, size_t size, bint for_several)
    cdef int sent(self, Segment segment, uint64_t sequence) except -1
    cdef bint map(self, Message message) except -1
    cdef Transfer take_signal(self, int kind, uint64_t segment_id)
    cdef int close(self) except -1
