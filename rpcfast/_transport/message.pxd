from rpcfast._transport.channel cimport Channel
from rpcfast._wire.frames cimport Header, SegmentRef
from rpcfast._transport.segments cimport Mapping


cdef class Transfer:
    cdef unsigned long long id
    cdef list pieces
    cdef Py_ssize_t index
    cdef size_t offset
    cdef size_t left
    cdef int move(self, char* other, size_t size, bint inward) except -1


cdef class Lease:
    cdef Channel channel
    cdef Mapping mapping
    cdef unsigned long long segment_id
    cdef long forks
    cdef unsigned long long hand_back(self) noexcept


cdef class Message:
    cdef Header header
    cdef bytes meta
    cdef bytes target
    cdef list parts
    cdef list outside
    cdef bint shared
    cdef SegmentRef ref
    cdef Lease lease
    cdef Transfer transfer
    cdef object error
    cdef size_t size
    cdef double arrived
    cdef object recipient

    cdef int expect_chunks(self) except -1
    cdef int use_segment(self, Channel channel, Mapping mapping) except -1
    cdef list gather_parts(self)


cdef Transfer transfer_of(unsigned long long transfer_id, list pieces)
cdef size_t padded(size_t size) noexcept
cdef Message decode(const char* data, size_t size)
