cimport cython
from libc.stdint cimport uint64_t

from rpcfast._runtime.future cimport Scheduler
from rpcfast._transport.chunks cimport ChunkSender, ChunkSink
from rpcfast._transport.message cimport Message, Transfer
from rpcfast._transport.sequencer cimport Sequencer
from rpcfast._transport.shared_memory.segments cimport Segment, SegmentPool
from rpcfast._wire.frames cimport Header


cdef class Inbox:
    cdef int arrived(self, Message message) except -1
    cdef int completed(self, Message message) except -1


@cython.final
cdef class Fanout:
    cdef list snapshot
    cdef Segment segment


@cython.final
cdef class Sharing:
    cdef Sequencer link
    cdef SegmentPool pool
    cdef double share_after
    cdef dict mappings

    cdef Segment write(self, list pieces, size_t size, bint for_several)
    cdef int sent(self, Segment segment, uint64_t sequence) except -1
    cdef bint map(self, Message message) except -1
    cdef Transfer take_signal(self, int kind, uint64_t segment_id, list spans=*)
    cdef int close(self) except -1


@cython.final
cdef class Link(ChunkSink):
    cdef Scheduler loop
    cdef public Inbox inbox
    cdef readonly object uid
    cdef public str name
    cdef public unsigned long reconnections
    cdef readonly ChunkSender chunks
    cdef Sharing sharing
    cdef dict incoming

    cdef Transfer send(self, Header* header, bytes meta, bytes target, list parts, bint borrow,
                       Fanout fanout=*)
    cdef int abort(self, Transfer transfer) except -1
    cdef int end_incoming(self, uint64_t transfer_id, object error) except -1
