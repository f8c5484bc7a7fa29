"""Shared memory between workers on one host.

A segment is an anonymous file (memfd) that the reader opens through /proc. It has no name to
leave behind, only its owner's user can open it, and it does not count against /dev/shm. Each has
one writer and one reader, for life. Where any step fails, the bytes go through the socket.

The GIL guards everything here.
"""

cimport cython
from libc.stdio cimport snprintf
from posix.fcntl cimport O_RDWR, open as open_file
from posix.mman cimport (
    MAP_FAILED,
    MAP_FIXED,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_READ,
    PROT_WRITE,
    mmap,
    munmap,
)
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close, getpid

from rpcfast._runtime.clock cimport now

import os


cdef extern from *:
    """
    #if defined(__linux__) && defined(MFD_CLOEXEC)
    #define new_anonymous_file() memfd_create("rpcfast", MFD_CLOEXEC)
    #define reserve(file, size) (fchmod(file, 0600) || posix_fallocate(file, 0, size))
    #else
    #define new_anonymous_file() (-1)
    #define reserve(file, size) (-1)
    #define MAP_POPULATE 0
    #endif
    """
    int new_anonymous_file() nogil
    int reserve(int file, size_t size) nogil
    int MAP_POPULATE
    int O_CLOEXEC

cdef enum:
    MAX_SEGMENTS = 128
    MAX_MAPPINGS = 256  # each costs a descriptor

cdef double IDLE_SECONDS = 10  # an unused segment is given back after this long
cdef double HELD_SECONDS = 1  # a reader that holds one for this long may be left to keep it

cdef set mappings = set()  # addresses of the live Mapping objects
cdef long forks = 0


cdef class Region:
    def __cinit__(self):
        self.descriptor = -1

    def __dealloc__(self):
        if self.data != NULL:
            munmap(self.data, self.size)
        if self.descriptor >= 0:
            close(self.descriptor)

    cdef void close_descriptor(self) noexcept:
        if self.descriptor >= 0:
            close(self.descriptor)
            self.descriptor = -1


@cython.final
cdef class Segment(Region):
    """The writer's side. Its descriptor stays open until the reader has mapped it."""


@cython.final
cdef class Mapping(Region):
    """The reader's side."""

    def __dealloc__(self):
        if mappings is not None:
            mappings.discard(<size_t><void*>self)


cdef Segment new_segment(size_t size):
    cdef Segment segment = Segment.__new__(Segment)
    cdef struct_stat status
    cdef void* data = MAP_FAILED
    cdef int file
    with nogil:
        file = new_anonymous_file()
        # Reserving every page now turns a lack of memory into an error here, not a SIGBUS later.
        if file >= 0 and reserve(file, size) == 0 and fstat(file, &status) == 0:
            data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0)
    segment.descriptor = file
    if data == MAP_FAILED:
        return None
    segment.data = <char*>data
    segment.size = size
    segment.ref = SegmentRef(0, size, status.st_ino, getpid(), file)
    return segment


cdef Mapping map_segment(SegmentRef* ref):
    """Map another process's segment, or return None."""
    if len(mappings) >= MAX_MAPPINGS:
        return None
    cdef Mapping mapping = Mapping.__new__(Mapping)
    cdef char path[64]
    cdef struct_stat status
    snprintf(path, sizeof(path), b"/proc/%u/fd/%u", ref.pid, ref.descriptor)
    mapping.descriptor = open_file(path, O_RDWR | O_CLOEXEC)
    if mapping.descriptor < 0 or fstat(mapping.descriptor, &status) != 0:
        return None
    if status.st_ino != ref.inode or <uint64_t>status.st_size != ref.size:
        return None
    cdef void* data = mmap(
        NULL, ref.size, PROT_READ | PROT_WRITE, MAP_SHARED, mapping.descriptor, 0
    )
    if data == MAP_FAILED:
        return None
    mapping.data = <char*>data
    mapping.size = ref.size
    mappings.add(<size_t><void*>mapping)
    return mapping


cdef size_t size_class(size_t size) noexcept:
    """Round up by at most an eighth, so that messages of similar size share segments."""
    cdef size_t step = 65536
    while step * 16 <= size:
        step *= 2
    return (size + step - 1) // step * step


@cython.final
cdef class SegmentPool:
    """All the segments that one worker writes to. Their readers are told of `evicted` ones."""

    def __init__(self, size_t limit):
        self.segments = {}
        self.evicted = []
        self.limit = limit

    cdef Segment take(self, object reader, size_t size):
        cdef Segment segment, best = None
        for segment in self.segments.values():
            if segment.reader is reader and not segment.in_use:
                if size <= segment.size <= 2 * size:
                    if best is None or segment.since > best.since:
                        best = segment
        if best is None:
            size = size_class(size)
            if not self.make_room(size):
                return None
            self.size += size  # before the GIL is released
            best = new_segment(size)
            if best is None:
                self.size -= size
                return None
            self.last_id += 1
            best.ref.id = self.last_id
            best.reader = reader
            best.in_use = True
            self.segments[best.ref.id] = best
        best.in_use = True
        best.since = now()
        return best

    cdef bint make_room(self, size_t size) except -1:
        cdef Segment segment, oldest
        cdef double held_since = now() - HELD_SECONDS
        if size > self.limit:
            return False
        while self.size + size > self.limit or len(self.segments) >= MAX_SEGMENTS:
            oldest = None
            for segment in self.segments.values():
                if segment.in_use and (segment.descriptor >= 0 or segment.since > held_since):
                    continue
                if oldest is None or segment.since < oldest.since:
                    oldest = segment
            if oldest is None:
                return False
            self.remove(oldest)
        return True

    cdef Segment find(self, object reader, uint64_t segment_id):
        cdef Segment segment = self.segments.get(segment_id)
        return segment if segment is not None and segment.reader is reader else None

    cdef bint awaits(self, object reader) except -1:
        """Whether the reader has yet to map one of its segments."""
        cdef Segment segment
        for segment in self.segments.values():
            if segment.reader is reader and segment.descriptor >= 0:
                return True
        return False

    cdef int remove(self, Segment segment) except -1:
        if self.segments.pop(segment.ref.id, None) is not None:
            self.size -= segment.size
            self.evicted.append(segment)
        return 0

    cdef int evict_idle(self) except -1:
        cdef Segment segment
        cdef double idle_since = now() - IDLE_SECONDS
        for segment in list(self.segments.values()):
            if segment.descriptor < 0 and segment.since < idle_since:
                self.remove(segment)
        return 0

    cdef int forget_reader(self, object reader) except -1:
        cdef Segment segment
        for segment in list(self.segments.values()):
            if segment.reader is reader:
                self.remove(segment)
        return 0


cdef long fork_count() noexcept:
    return forks


def _count_fork():
    global forks
    forks += 1


def _make_mappings_private():
    """Keep a forked child's writes to received arrays from reaching its parent."""
    cdef Mapping mapping
    cdef size_t address
    for address in mappings:
        mapping = <Mapping><void*>address
        if MAP_FAILED == mmap(mapping.data, mapping.size, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_FIXED, mapping.descriptor, 0):
            raise MemoryError("A received array could not be made private to the forked child")


os.register_at_fork(before=_count_fork, after_in_child=_make_mappings_private)
