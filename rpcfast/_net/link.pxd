from libc.stdint cimport uint64_t

from rpcfast._net.channel cimport Channel
from rpcfast._net.frames cimport Header
from rpcfast._net.message cimport Message, Transfer
from rpcfast._net.segments cimport Segment, SegmentPool


cdef class Inbox:
    cdef int arrived(self, Message message) except -1
    cdef int completed(self, Message message) except -1


cdef class Link(Channel):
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

    cdef Transfer send(self, Header* header, bytes meta, bytes target, list parts, bint borrow)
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
