from libc.stdint cimport uint64_t

from rpcfast._wire.frames cimport SegmentRef


cdef class Region:
    cdef char* data
    cdef size_t size
    cdef int descriptor
    cdef void close_descriptor(self) noexcept


cdef class Segment(Region):
    cdef SegmentRef ref
    cdef object reader
    cdef bint in_use
    cdef double since
    cdef uint64_t transfer_id
    cdef list layout


cdef class Mapping(Region):
    pass


cdef class SegmentPool:
    cdef dict segments
    cdef size_t limit
    cdef readonly size_t size
    cdef uint64_t last_id
    cdef list evicted
    cdef Segment take(self, object reader, size_t size)
    cdef Segment find(self, object reader, uint64_t segment_id)
    cdef bint awaits(self, object reader) except -1
    cdef int remove(self, Segment segment) except -1
    cdef bint make_room(self, size_t size) except -1
    cdef int evict_idle(self) except -1
    cdef int forget_reader(self, object reader) except -1


cdef Mapping map_segment(SegmentRef* ref)
cdef long fork_count() noexcept
