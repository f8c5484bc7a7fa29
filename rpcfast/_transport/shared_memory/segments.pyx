"""Shared memory between workers on one host.

A segment is an anonymous file (memfd) that a reader opens through /proc. It has no name to leave
behind, only its owner's user can open it, it does not count against /dev/shm, and its size is
sealed, so nobody can turn an access into a SIGBUS. It has one writer. It has either one reader for
life, or any readers, who map it copy-on-write. Where any step fails, the bytes go by the socket.

The runtime lock guards everything here.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdio cimport snprintf
from posix.fcntl cimport O_NONBLOCK, O_RDWR, open as open_file
from posix.mman cimport (
    MAP_FAILED,
    MAP_FIXED,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    munmap,
)
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport _SC_PAGESIZE, close, getpid, pipe, sysconf

from rpcfast._runtime.clock cimport now
from rpcfast._transport.tuning cimport (
    MAX_MAPPINGS,
    MAX_SEGMENTS,
    SEGMENT_HELD_TIME,
    SEGMENT_IDLE_TIME,
)

import os

from rpcfast._runtime import cgroup


cdef extern from *:
    """
    #if defined(__linux__) && defined(MFD_CLOEXEC)
    #define new_anonymous_file(name) memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING)
    #define reserve(file, size) (fchmod(file, 0600) || posix_fallocate(file, 0, size) \\
                                 || fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW))
    #else
    #define new_anonymous_file(name) (-1)
    #define reserve(file, size) (-1)
    #define MAP_POPULATE 0
    #define MADV_REMOVE MADV_NORMAL
    #define O_PATH 0
    #endif
    """
    int new_anonymous_file(const char* name) nogil
    int reserve(int file, size_t size) nogil
    int MAP_POPULATE
    int MADV_REMOVE
    int O_CLOEXEC
    int O_PATH

cdef set mappings = set()  # addresses of the live Mapping objects that hold a descriptor
cdef long forks = 0


cdef class Region:
    def __cinit__(self):
        self.descriptor = -1

    def __dealloc__(self):
        if self.data != NULL:
            munmap(self.data, self.size)
        if self.descriptor >= 0:
            close(self.descriptor)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    cdef void close_descriptor(self) noexcept:
        if self.descriptor >= 0:
            close(self.descriptor)
            self.descriptor = -1

    cdef int trim(self, list spans) except -1:
        """Free every page of the file that none of these (offset, size) pairs touches."""
        cdef size_t page = sysconf(_SC_PAGESIZE), start = 0, offset, size
        for offset, size in [*sorted(spans), (self.size, 0)]:
            if start < offset // page * page:
                madvise(self.data + start, offset // page * page - start, MADV_REMOVE)
            start = max(start, (offset + size + page - 1) // page * page)
        return 0


@cython.final
cdef class Segment(Region):
    """The owner's side. Its descriptor stays open for as long as someone may map it."""


@cython.final
cdef class Mapping(Region):
    """The other side."""

    def __dealloc__(self):
        if mappings is not None:
            mappings.discard(<size_t><void*>self)

    def stop_tracking(self):
        """For memory that a fork need not make private. This frees a descriptor."""
        mappings.discard(<size_t><void*>self)
        self.close_descriptor()


cdef bint map_new_file(Segment segment, size_t size) noexcept nogil:
    cdef struct_stat status
    cdef int file = new_anonymous_file(b"rpcfast")
    segment.descriptor = file
    # Reserving every page now turns a lack of memory into an error here, not a SIGBUS later.
    if file < 0 or reserve(file, size) != 0 or fstat(file, &status) != 0:
        return False
    cdef void* data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0)
    if data == MAP_FAILED:
        return False
    segment.data, segment.size = <char*>data, size
    segment.ref = SegmentRef(0, size, status.st_dev, status.st_ino, getpid(), file, False)
    return True


cdef Segment new_segment(size_t size):
    """A segment outside any pool, or None. It keeps the GIL, so it is for small ones."""
    cdef Segment segment = Segment.__new__(Segment)
    return segment if map_new_file(segment, size) else None


cdef int open_segment(const SegmentRef* ref) noexcept:
    """In another pid namespace the path is some other file, and closing that would drop the
    locks that this process has on it. A descriptor for the path alone has no such effect."""
    cdef char path[64]
    cdef struct_stat status
    cdef int file = -1
    snprintf(path, sizeof(path), b"/proc/%u/fd/%u", ref.pid, ref.descriptor)
    cdef int location = open_file(path, O_PATH | O_CLOEXEC)
    if location < 0:
        return -1
    if (
        fstat(location, &status) == 0
        and <uint64_t>status.st_dev == ref.device
        and status.st_ino == ref.inode
        and (<uint64_t>status.st_size == ref.size or not ref.size)
    ):
        snprintf(path, sizeof(path), b"/proc/self/fd/%d", location)
        file = open_file(path, O_RDWR | O_NONBLOCK | O_CLOEXEC)
    close(location)
    return file


cdef Region new_pipe():
    """A pipe that neighbours open as they do a segment, or None. One descriptor is both its ends,
    so a write never raises SIGPIPE."""
    cdef int ends[2]
    cdef struct_stat status
    if pipe(ends) != 0:
        return None
    fstat(ends[0], &status)
    cdef SegmentRef ref = SegmentRef(0, 0, status.st_dev, status.st_ino, getpid(), ends[0], False)
    try:
        return open_pipe(&ref)
    finally:
        close(ends[0])
        close(ends[1])


cdef Region open_pipe(const SegmentRef* ref):
    cdef Region opened = Region.__new__(Region)
    opened.descriptor, opened.ref = open_segment(ref), ref[0]
    opened.ref.descriptor = opened.descriptor
    return opened if opened.descriptor >= 0 else None


cdef Mapping map_segment(const SegmentRef* ref):
    """Map another process's segment, or return None."""
    if len(mappings) >= MAX_MAPPINGS and not ref.copy_on_write:
        return None
    cdef Mapping mapping = Mapping.__new__(Mapping)
    mapping.descriptor = open_segment(ref)
    if mapping.descriptor < 0:
        return None
    cdef int kind = MAP_PRIVATE if ref.copy_on_write else MAP_SHARED
    cdef void* data = mmap(NULL, ref.size, PROT_READ | PROT_WRITE, kind, mapping.descriptor, 0)
    if data == MAP_FAILED:
        return None
    mapping.data, mapping.size, mapping.ref = <char*>data, ref.size, ref[0]
    if ref.copy_on_write:
        mapping.close_descriptor()
    else:
        mappings.add(<size_t><void*>mapping)
    return mapping


cdef size_t size_class(size_t size) noexcept:
    """Round up by at most an eighth, so that messages of similar size share segments."""
    cdef size_t step = 65536
    while step * 16 <= size:
        step *= 2
    return (size + step - 1) // step * step


cdef inline bint is_free(Segment segment) except -1:
    return not (segment.writers or segment.holders or segment.kept or segment.is_retired)


cdef inline bint is_needed(Segment segment) except -1:
    """Otherwise the pool may forget it: a reader's mapping keeps its memory."""
    return segment.writers or len(segment.unmapped)


@cython.final
cdef class SegmentPool:
    """All the segments that one worker writes to. Their readers are told of `evicted` ones."""

    def __init__(self, size_t limit):
        self.segments = {}
        self.evicted = []
        self.limit = limit

    cdef Segment take(self, object reader, size_t size):
        """A segment to write to, or None. The caller must take 1 off its `writers` afterwards."""
        cdef Segment segment, best = None
        for segment in self.segments.values():
            if segment.reader is reader and size <= segment.size <= 2 * size and is_free(segment):
                if best is None or segment.since > best.since:
                    best = segment
        if best is None:
            return self.make(reader, size_class(size))
        best.writers += 1
        return best

    cdef Segment make(self, object reader, size_t size):
        cdef Segment segment
        cdef bint is_mapped
        if size > self.limit:
            return None
        # Under a cgroup's limit the kernel kills where `fallocate` would have failed.
        cdef double spare = max(0.0, cgroup.memory_headroom() + self.size) / 2
        for segment in list(self.segments.values()):  # those that a growing message has outgrown
            if segment.reader is reader and size // 4 <= segment.size < size and is_free(segment):
                self.remove(segment)
        segment = Segment.__new__(Segment)
        segment.reader, segment.holders, segment.unmapped, segment.writers = reader, {}, {}, 1
        if not self.make_room(size, <size_t>min(spare, <double>self.limit)):
            return None
        self.size += size  # before the GIL is released
        with nogil:
            is_mapped = map_new_file(segment, size)
        if not is_mapped:
            self.size -= size
            return None
        self.last_id += 1
        segment.ref.id, segment.ref.copy_on_write = self.last_id, reader is None
        self.segments[segment.ref.id] = segment
        return segment

    cdef bint make_room(self, size_t size, size_t limit) except -1:
        cdef Segment segment, oldest
        cdef double held_since = now() - SEGMENT_HELD_TIME / 1e6
        while self.size + size > limit or len(self.segments) >= MAX_SEGMENTS:
            oldest = None
            for segment in self.segments.values():
                if is_needed(segment) or (segment.holders and segment.since > held_since):
                    continue
                if oldest is None or segment.since < oldest.since:
                    oldest = segment
            if oldest is None:
                return False
            self.remove(oldest)
        return True

    cdef int review(self, Segment segment) except -1:
        """Its writers or readers have changed."""
        segment.since = now()
        if segment.kept and not (segment.writers or segment.holders or segment.is_retired):
            segment.trim(segment.kept)
            segment.is_retired = True
        if segment.is_retired and not is_needed(segment):
            self.remove(segment)
        return 0

    cdef int remove(self, Segment segment) except -1:
        if self.segments.pop(segment.ref.id, None) is not None:
            self.size -= segment.size
            if segment.reader is not None:
                self.evicted.append(segment)
        return 0

    cdef bint awaits(self, object reader) except -1:
        """Whether the reader has yet to map a segment."""
        cdef Segment segment
        for segment in self.segments.values():
            if reader in segment.unmapped:
                return True
        return False

    cdef int evict_idle(self) except -1:
        cdef Segment segment
        cdef double idle_since = now() - SEGMENT_IDLE_TIME / 1e6
        for segment in list(self.segments.values()):
            if (segment.is_retired or segment.since < idle_since) and not is_needed(segment):
                self.remove(segment)
        return 0

    cdef int forget_reader(self, object reader) except -1:
        cdef Segment segment
        for segment in list(self.segments.values()):
            # A worker that counts as lost may be alive, with arrays in it.
            if segment.reader is reader or reader in segment.holders:
                segment.is_retired = True
                segment.holders.pop(reader, None)
                segment.unmapped.pop(reader, None)
                self.review(segment)
        return 0


cdef long fork_count() noexcept:
    return forks


def _make_mappings_private():
    """Around a fork, so that neither process sees what the other writes to a received array.

    The file then stays as it is: a lease that has seen a fork never lets its writer reuse it. This
    runs on both sides afterwards too, for what another thread received at the last moment.
    """
    global forks
    cdef Mapping mapping
    cdef size_t address
    forks += 1
    for address in list(mappings):
        if address not in mappings or not (<Mapping><void*>address).leases:
            continue
        mapping = <Mapping><void*>address
        if MAP_FAILED == mmap(mapping.data, mapping.size, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_FIXED, mapping.descriptor, 0):
            raise MemoryError("A received array could not be made private for a fork")
        mapping.stop_tracking()  # mapping it afresh at the next fork would undo our writes


os.register_at_fork(
    before=_make_mappings_private,
    after_in_parent=_make_mappings_private,
    after_in_child=_make_mappings_private,
)
