from libc.stdint cimport uint64_t

from rpcfast._runtime.future cimport Scheduler
from rpcfast._transport.channel cimport Channel
from rpcfast._wire.frames cimport Header
from rpcfast._transport.message cimport Message, Transfer
from rpcfast._transport.segments cimport Segment, SegmentPool


cdef class Inbox:
    cdef int arrived(self, Message message) except -1
    cdef int completed(self, Message message) except -1


cdef class Fanout:
    cdef list snapshot


cdef class Link(Channel):
    cdef Scheduler loop
    cdef readonly unsigned long reconnections
    cdef public Inbox inbox
    cdef readonly object uid
    cdef SegmentPool segments
    cdef double share_after
    cdef list outgoing
    cdef bint sending_chunks
    cdef size_t unacknowledged
    cdef uint64_t last_received
    cdef readonly uint64_t received_bytes
    cdef bint garbled
    cdef dict incoming
    cdef dict mappings
    cdef size_t taken

    cdef Transfer send(self, Header* header, bytes meta, bytes target, list parts, bint borrow,
                       Fanout fanout=*)
    cdef Segment share(self, list pieces, size_t size)
    cdef int send_chunks(self) except -1
    cdef int send_chunk(self, Transfer transfer) except -1
    cdef int abort(self, Transfer transfer) except -1
    cdef int receive(self, const char* data, size_t size) except -1
    cdef int receive_message(self, Message message) except -1
    cdef int receive_chunk(self, uint64_t transfer_id, const char* data, size_t size) except -1
    cdef int receive_signal(self, int kind, uint64_t subject) except -1
    cdef int end_incoming(self, uint64_t transfer_id, object error) except -1


cdef int drop_evicted(SegmentPool segments) except -1
