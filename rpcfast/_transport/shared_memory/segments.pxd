cimport cython
from libc.stdint cimport uint64_t

from rpcfast._wire.frames cimport SegmentRef


cdef class Region:
    cdef char* data
    cdef size_t size
    cdef int descriptor
    cdef SegmentRef ref
    cdef void close_descriptor(self) noexcept
    cdef int trim(self, list spans) except -1


@cython.final
cdef class Segment(Region):
    cdef object reader  # None if any may read it
    cdef dict holders  # for each reader, how many messages in it that has not released
    cdef dict unmapped  # for each reader, the numbers of the messages that it has yet to map
    cdef int writers
    cdef bint is_retired
    cdef double since
    cdef list layout
    cdef list kept  # the (offset, size) of each array that a reader keeps for good


@cython.final
cdef class Mapping(Region):
    cdef int leases


@cython.final
cdef class SegmentPool:
    cdef dict segments
    cdef size_t limit
    cdef readonly size_t size
    cdef uint64_t last_id
    cdef list evicted
    cdef Segment take(self, object reader, size_t size)
    cdef Segment make(self, object reader, size_t size)
    cdef bint make_room(self, size_t size, size_t limit) except -1
    cdef int review(self, Segment segment) except -1
    cdef int remove(self, Segment segment) except -1
    cdef bint awaits(self, object reader) except -1
    cdef int evict_idle(self) except -1
    cdef int forget_reader(self, object reader) except -1


cdef Segment new_segment(size_t size)
cdef Region new_pipe()
cdef Region open_pipe(const SegmentRef* ref)
cdef Mapping map_segment(const SegmentRef* ref)
cdef long fork_count() noexcept
