"""A queue of frames in memory that two processes share, and the word that tells of new frames.

A Ring has one writer and one reader; the runtime lock serializes each side. The writer fills a
record and then moves the head with release order. The reader loads the head with acquire order, so
it never sees part of a record, even if the writer dies in the middle of one. The tail goes the
other way in the same manner. Neither side trusts what it reads: a position out of range, or a
record that fails its checksum, raises ValueError.

A reader has one Doorbell for all its rings: a bit for each, and one that says it sleeps. Every
change is an atomic read-modify-write of that one word, so all of them fall in one order. If a
writer's comes before the reader's `begin_sleep`, the reader sees the bit and stays awake. If it
comes after, the writer sees the sleeper and sends a wake-up. A writer that finds its own bit still
set sends none, since whoever set it was in one of those two cases. A reader that takes a bit reads
that ring until it is empty.
"""

cimport cython
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.string cimport memcpy

from rpcfast._wire.atomics cimport fetch_and, fetch_or, load_acquire, store_release


cdef enum:
    RECORD_ALIGNMENT = 64  # so that the writer stays off the cache line that is being read

cdef struct Record:
    uint64_t size
    uint64_t checksum

cdef uint64_t SKIP = 0xFFFFFFFF  # as a size: the next record is at the start of the ring
cdef uint64_t ASLEEP = <uint64_t>1 << DOORBELL_SLOTS


cdef inline size_t span_of(size_t size) noexcept:
    return (sizeof(Record) + size + RECORD_ALIGNMENT - 1) & ~<size_t>(RECORD_ALIGNMENT - 1)


cdef inline uint64_t checksum_of(const Record* record, size_t size, uint64_t position) noexcept:
    """The position is part of it, so that a record from an earlier lap fails."""
    cdef const uint64_t* word = <const uint64_t*>(record + 1)
    cdef const uint64_t* end = word + (size + 15) // 16 * 2
    cdef uint64_t even = ~position, odd = size
    while word < end:
        even += word[0]
        odd += word[1]
        word += 2
    return even * <uint64_t>0x9E3779B97F4A7C15 + odd


cdef char* start_of(view, size_t least) except NULL:
    cdef Py_buffer* buffer = PyMemoryView_GET_BUFFER(view)
    if buffer.readonly or <size_t>buffer.len < least or <size_t>buffer.buf % 8:
        raise ValueError("the shared memory is too small, misaligned or read-only")
    return <char*>buffer.buf


@cython.final
cdef class Ring:
    """One end of a ring in zeroed memory: a header, and then a power of two of bytes."""

    def __cinit__(self, memory):
        self.memory = memoryview(memory)
        cdef char* start = start_of(self.memory, RING_HEADER_BYTES + 4 * RECORD_ALIGNMENT)
        self.capacity = self.memory.nbytes - RING_HEADER_BYTES
        if self.capacity & (self.capacity - 1):
            raise ValueError("the size of a ring must be a power of two")
        self.head, self.tail = <uint64_t*>start, <uint64_t*>(start + RING_HEADER_BYTES // 2)
        self.data = start + RING_HEADER_BYTES
        self.largest = self.capacity // 2 - sizeof(Record)  # which always fits an empty ring

    cdef char* reserve(self, size_t size) except? NULL:
        """Where to write a frame, or NULL if there is no room. Nothing shows until `publish`."""
        if size > self.largest:
            return NULL
        cdef size_t offset = self.position & (self.capacity - 1), span = span_of(size)
        cdef size_t skipped = self.capacity - offset if offset + span > self.capacity else 0
        if self.position + skipped + span - self.other > self.capacity:
            self.other = load_acquire(self.tail)
            if self.position - self.other > self.capacity:
                raise ValueError("the tail of the ring is out of range")
            if self.position + skipped + span - self.other > self.capacity:
                return NULL
        if skipped:
            (<Record*>(self.data + offset))[0] = Record(SKIP, ~self.position)
            self.position += skipped
            offset = 0
        return self.data + offset + sizeof(Record)

    cdef void publish(self, size_t size) noexcept:
        cdef Record* record = <Record*>(self.data + (self.position & (self.capacity - 1)))
        record[0] = Record(size, checksum_of(record, size, self.position))
        self.position += span_of(size)
        store_release(self.head, self.position)

    cpdef bint has_unread(self) noexcept:
        if self.other == self.position:
            self.other = load_acquire(self.head)
        return self.other != self.position

    cdef const char* peek(self, size_t* size) except? NULL:
        """The oldest frame, or NULL. It stays in place until `consume`."""
        if not self.has_unread():
            return NULL
        cdef size_t offset = self.position & (self.capacity - 1)
        cdef Record record = (<Record*>(self.data + offset))[0]
        if record.size == SKIP and record.checksum == ~self.position:
            self.position += self.capacity - offset
            offset = 0
            record = (<Record*>self.data)[0]
        cdef uint64_t unread = self.other - self.position
        if (
            unread > self.capacity
            or record.size > self.largest
            or span_of(record.size) > min(unread, <uint64_t>(self.capacity - offset))
            or record.checksum
            != checksum_of(<Record*>(self.data + offset), record.size, self.position)
        ):
            raise ValueError("the ring is damaged")
        size[0] = record.size
        return self.data + offset + sizeof(Record)

    cdef void consume(self, size_t size) noexcept:
        self.position += span_of(size)
        store_release(self.tail, self.position)

    def write(self, bytes frame not None):
        """`reserve` and `publish`, for a simulator. False if there is no room."""
        cdef char* target = self.reserve(len(frame))
        if target != NULL:
            memcpy(target, <char*>frame, len(frame))
            self.publish(len(frame))
        return target != NULL

    def read(self):
        """`peek` and `consume`, for a simulator."""
        cdef size_t size = 0
        cdef const char* data = self.peek(&size)
        if data == NULL:
            return None
        frame = data[:size]
        self.consume(size)
        return frame


@cython.final
cdef class Doorbell:
    def __cinit__(self, memory):
        self.memory = memoryview(memory)
        self.word = <uint64_t*>start_of(self.memory, sizeof(uint64_t))

    cpdef bint ring(self, int slot) noexcept:
        """The writer has published a frame. Returns whether it must also wake the reader."""
        cdef uint64_t bit = <uint64_t>1 << slot
        return fetch_or(self.word, bit) & (ASLEEP | bit) == ASLEEP

    cdef bint has_rung(self) noexcept nogil:
        return load_acquire(self.word) & ~ASLEEP != 0

    cpdef uint64_t take(self) noexcept:
        """Clear and return the bits of the rings that have new frames."""
        return fetch_and(self.word, ASLEEP) & ~ASLEEP if self.has_rung() else 0

    cpdef bint begin_sleep(self) noexcept:
        """Whether the reader may sleep. Either way `end_sleep` must follow."""
        self.sleepers += 1  # the last to wake may be slower than the next to sleep
        return fetch_or(self.word, ASLEEP) & ~ASLEEP == 0

    cpdef void end_sleep(self) noexcept:
        self.sleepers -= 1
        if not self.sleepers:
            fetch_and(self.word, ~ASLEEP)
