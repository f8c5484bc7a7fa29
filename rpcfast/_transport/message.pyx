"""A received message: decoding its frame, and gathering the parts that come another way."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport _Py_REFCNT
from libc.string cimport memcpy

from rpcfast._runtime.clock cimport now
from rpcfast._transport.shared_memory.blocks cimport (
    ALIGNMENT,
    AS_BLOCK,
    AS_BYTEARRAY,
    copy,
    data_of,
    keep_heap_warm,
    new_part,
    size_of,
    window,
)
from rpcfast._transport.shared_memory.segments cimport fork_count
from rpcfast._transport.tuning cimport SMALL_PART_BYTES, SPARSE_BYTES, SPARSE_TIME
from rpcfast._wire.frames cimport (
    IN_SEGMENT,
    INLINE,
    SEGMENT_KEPT,
    SEGMENT_RELEASED,
    SEGMENT_TRIMMED,
    Part,
    Span,
)

import os

cdef size_t MAX_PART_BYTES = (<size_t>1) << 46
cdef dict sparse = {}  # since when each Lease has been sparse, by its address; oldest first


@cython.final
cdef class Transfer:
    """A place in a series of parts, which chunks are read from or written to."""

    cdef char* contiguous(self, size_t size) except? NULL:
        """Where the next bytes are, or NULL if they span several parts."""
        piece = self.pieces[self.index]
        return data_of(piece) + self.offset if size <= size_of(piece) - self.offset else NULL

    cdef int move(self, char* other, size_t size, bint inward) except -1:
        """Copy the next bytes, or with NULL pass over them. Other threads may run meanwhile, but
        must not call this."""
        cdef size_t count
        cdef list pieces = self.pieces
        self.left -= size
        while size:
            piece = pieces[self.index]
            count = min(size, size_of(piece) - self.offset)
            if other != NULL:
                if inward:
                    copy(data_of(piece) + self.offset, other, count)
                else:
                    copy(other, data_of(piece) + self.offset, count)
                other += count
            size -= count
            self.offset += count
            if self.offset == size_of(piece):
                self.index += 1
                self.offset = 0
        return 0


cdef Transfer transfer_of(unsigned long long transfer_id, list pieces):
    cdef Transfer transfer = Transfer.__new__(Transfer)
    keep_heap_warm()
    transfer.id = transfer.last_frame = transfer_id
    transfer.pieces = pieces
    for piece in pieces:
        transfer.left += size_of(piece)
    return transfer


@cython.final
@cython.no_gc
cdef class Lease:
    """Keeps the writer off a segment for as long as any array points into it."""

    def __dealloc__(self):
        self.leave_mapping()
        if self.segment_id:
            kind = SEGMENT_RELEASED if self.forks == fork_count() else SEGMENT_KEPT
            self.link.signal(kind, self.segment_id)

    cdef unsigned long long hand_back(self) noexcept:
        """If the one reference left is the caller's, the id for its next header's `released`."""
        cdef unsigned long long segment_id = self.segment_id
        if _Py_REFCNT(<PyObject*>self) > 1 or self.forks != fork_count():
            return 0
        self.leave_mapping()
        self.segment_id = 0
        return segment_id

    cdef void leave_mapping(self) noexcept:
        """The writer may now fill it again, so neither a fork nor a trim may touch it for us."""
        if self.mapping is not None:
            self.mapping.leases -= 1
            self.mapping = None
        if sparse:
            sparse.pop(<size_t><void*>self, None)

    cdef int trim(self) except -1:
        """Give up the segment's reuse, so that the remaining arrays hold only their own pages."""
        cdef unsigned long long segment_id = self.segment_id
        cdef Span span
        cdef bytes spans = b""
        if self.forks != fork_count():  # the child may have the arrays that are gone here
            return 0
        self.segment_id = 0
        if not self.mapping.ref.copy_on_write:
            self.mapping.trim(list(self.arrays.items()))
            return self.link.signal(SEGMENT_KEPT, segment_id) if segment_id else 0
        if segment_id:  # only its writer hears what all the readers keep
            for offset, size in list(self.arrays.items()):
                span = Span(offset, size)
                spans += (<char*>&span)[:sizeof(Span)]
            self.link.send_bytes(SEGMENT_TRIMMED, segment_id, <char*>spans, len(spans))
        return 0


@cython.final
@cython.no_gc
cdef class LeasedArray:
    """Owns the memory of one array in a leased segment."""

    cdef Lease lease
    cdef size_t offset

    def __dealloc__(self):
        self.lease.unused += <size_t>self.lease.arrays.pop(self.offset)
        note_if_sparse(self.lease)


cdef int note_if_sparse(Lease lease) except -1:
    if sparse is None:  # the interpreter is ending
        return 0
    if not lease.arrays:
        sparse.pop(<size_t><void*>lease, None)
    elif lease.unused > lease.mapping.size // 2:
        sparse.setdefault(<size_t><void*>lease, now())
    return 0


def trim_sparse_segments(size_t allowed=SPARSE_BYTES):
    cdef size_t address, unused = 0
    cdef Lease lease
    for address, since in reversed(list(sparse.items())):
        if address in sparse:
            lease = <Lease><void*>address
            unused += lease.unused
            if unused > allowed or now() - <double>since > SPARSE_TIME / 1e6:
                del sparse[address]
                lease.trim()


os.register_at_fork(before=lambda: trim_sparse_segments(0))  # afterwards it is too late


cdef size_t padded(size_t size) noexcept:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


@cython.final
@cython.freelist(16)
cdef class Message:
    """`outside` lists (index, form, size) for each part that was not in the frame."""

    cdef int expect_chunks(self) except -1:
        pieces = []
        try:
            for index, form, size in self.outside:
                self.parts[index] = new_part(form, size)
                pieces.append(self.parts[index])
        except MemoryError as error:
            self.parts = None
            self.error = error
        else:
            self.transfer = transfer_of(self.header.sequence, pieces)
        return 0

    cdef int use_segment(self, Sequencer link, Mapping mapping) except -1:
        cdef size_t needed = 0
        for _index, _form, size in self.outside:
            needed += padded(size)
        if needed > mapping.size:
            raise ValueError("the parts overrun their segment")
        self.lease = Lease.__new__(Lease)
        self.lease.link = link
        self.lease.mapping = mapping
        mapping.leases += 1
        self.lease.segment_id = self.ref.id
        self.lease.forks = fork_count()
        return 0

    cdef list gather_parts(self):
        """Return all the parts. This may copy much, so the event loop does not call it."""
        cdef list parts = self.parts
        cdef Lease lease = self.lease
        cdef LeasedArray array
        cdef char* data
        cdef size_t size
        self.lease = None
        if self.error is not None:
            raise self.error
        if lease is None:
            return parts
        if sparse:
            trim_sparse_segments()
        data, lease.arrays, lease.unused = lease.mapping.data, {}, lease.mapping.size
        # Copying a small array costs less than the segment's reuse, should it outlive the others.
        # In a segment with several readers the arrays tend to be replaced together.
        cdef size_t least = lease.mapping.size // (256 if self.ref.copy_on_write else 16)
        for index, form, size in self.outside:
            if form == AS_BLOCK and size >= min(<size_t>SMALL_PART_BYTES, least):
                array = LeasedArray.__new__(LeasedArray)
                array.lease, array.offset = lease, data - lease.mapping.data
                lease.arrays[array.offset] = size
                lease.unused -= size
                parts[index] = window(array, data, size)
            else:
                parts[index] = new_part(form, size)
                copy(data_of(parts[index]), data, size)
            data += padded(size)
        note_if_sparse(lease)
        return parts


cdef inline const char* advance(const char** cursor, const char* end, size_t size) except NULL:
    cdef const char* start = cursor[0]
    if size > <size_t>(end - start):
        raise ValueError("the frame is cut short")
    cursor[0] = start + size
    return start


cdef Message decode(const char* data, size_t size):
    """Copy a frame into a Message. Raises ValueError if it is malformed."""
    cdef Message message = Message.__new__(Message)
    cdef Header* header = &message.header
    cdef const char* end = data + size
    cdef const char* start
    cdef const Part* table
    cdef Part entry
    cdef size_t i
    memcpy(header, advance(&data, end, sizeof(Header)), sizeof(Header))
    message.size = size
    message.arrived = now()
    if header.meta_size:
        message.meta = advance(&data, end, header.meta_size)[:header.meta_size]
    if header.target_size:
        message.target = advance(&data, end, header.target_size)[:header.target_size]
    table = <const Part*>advance(&data, end, header.part_count * sizeof(Part))
    message.parts = []
    for i in range(header.part_count):
        entry = table[i]  # read once, since a ring's writer could still change it
        if entry.form > AS_BYTEARRAY or entry.place > IN_SEGMENT:
            raise ValueError("a part is of an unknown kind")
        if entry.place == INLINE:
            start = advance(&data, end, entry.size)
            part = new_part(entry.form, entry.size)
            memcpy(data_of(part), start, entry.size)
            message.parts.append(part)
            continue
        if entry.size > MAX_PART_BYTES or message.size > MAX_PART_BYTES:
            raise ValueError("a part is impossibly large")
        if message.outside is None:
            message.outside = []
        message.outside.append((i, entry.form, entry.size))
        message.parts.append(None)
        message.size += entry.size
        message.shared |= entry.place == IN_SEGMENT
    if message.shared:
        memcpy(&message.ref, advance(&data, end, sizeof(SegmentRef)), sizeof(SegmentRef))
    if data != end:
        raise ValueError("the frame has bytes left over")
    return message


def inspect_frame(bytes frame not None):
    """Decode one frame into (kind, meta, target, parts), for tests of the decoder."""
    cdef Message message = decode(frame, len(frame))
    return message.header.kind, message.meta, message.target, message.parts
