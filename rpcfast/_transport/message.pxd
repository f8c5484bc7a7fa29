from rpcfast._transport.shared_memory.segments cimport Mapping
from rpcfast._transport.sequencer cimport Sequencer
from rpcfast._wire.frames cimport Header, SegmentRef


cdef class Transfer:
    cdef unsigned long long id
    cdef unsigned long long last_frame  # of those that went to the sequencer
    cdef list pieces
    cdef Py_ssize_t index
    cdef size_t offset
    cdef size_t left
    cdef char* contiguous(self, size_t size) except? NULL
    cdef int move(self, char* other, size_t size, bint inward) except -1


cdef class Lease:
    cdef Sequencer link
    cdef Mapping mapping
    cdef unsigned long long segment_id
    cdef long forks
    cdef dict arrays  # the size of each that lives, by its offset
    cdef size_t unused
    cdef void leave_mapping(self) noexcept
    cdef int trim(self) except -1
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
    cdef object epoch  # the layer above keeps with it the code that it may name

    cdef int expect_chunks(self) except -1
    cdef int use_segment(self, Sequencer link, Mapping mapping) except -1
    cdef list gather_parts(self)


cdef Transfer transfer_of(unsigned long long transfer_id, list pieces)
cdef size_t padded(size_t size) noexcept
cdef Message decode(const char* data, size_t size)
