"""A link's large parts by way of shared segments: writing them, mapping them, and the signals by
which the writer learns when it may write again.

The GIL guards everything here.
"""

cimport cython
from libc.math cimport INFINITY

from rpcfast._runtime.clock cimport now
from rpcfast._transport.shared_memory.blocks cimport data_of, size_of, window
from rpcfast._transport.shared_memory.copying cimport copy
from rpcfast._transport.message cimport padded, transfer_of
from rpcfast._transport.shared_memory.segments cimport Mapping, map_segment
from rpcfast._transport.tuning cimport SHARE_RETRY_TIME
from rpcfast._wire.frames cimport (
    SEGMENT_DROPPED,
    SEGMENT_MAPPED,
    SEGMENT_REFUSED,
    SEGMENT_RELEASED,
)


@cython.final
cdef class Sharing:
    """`pool` is None for a peer with which memory cannot be shared."""

    def __init__(self, Sequencer link not None, SegmentPool pool):
        self.link, self.pool = link, pool
        self.share_after = INFINITY if pool is None else 0
        self.mappings = {}

    cdef Segment write(self, list pieces, size_t size, bint for_several):
        """Copy the pieces into a segment, if one is to be had. The caller is one of its writers."""
        cdef Segment segment = self.pool.take(None if for_several else self.link, size)
        drop_evicted(self.pool)
        if segment is None:
            return None
        cdef char* cursor = segment.data
        segment.layout = [size_of(piece) for piece in pieces]
        for piece in pieces:
            copy(cursor, data_of(piece), size_of(piece))
            cursor += padded(size_of(piece))
        return segment

    cdef int sent(self, Segment segment, uint64_t sequence) except -1:
        """A message names the segment. This must come before any answer can be read."""
        if self.link.closed_because is None:
            segment.holders[self.link] = segment.holders.get(self.link, 0) + 1
            if segment.descriptor >= 0:
                segment.unmapped.setdefault(self.link, []).append(sequence)
        elif segment.reader is self.link:
            segment.is_retired = True
        return 0

    cdef bint map(self, Message message) except -1:
        """Lend a message its segment. Otherwise its parts will come in chunks."""
        cdef Mapping mapping = self.mappings.get(message.ref.id)
        if mapping is None:
            mapping = None if self.pool is None else map_segment(&message.ref)
            self.link.signal(SEGMENT_REFUSED if mapping is None else SEGMENT_MAPPED, message.ref.id)
            if mapping is None:
                return False
            if not message.ref.copy_on_write:  # or it would keep what this reader wrote to it
                self.mappings[message.ref.id] = mapping
        message.use_segment(self.link, mapping)
        return True

    cdef Transfer take_signal(self, int kind, uint64_t segment_id):
        """Returns the content of a refused segment, to be sent in chunks."""
        cdef Transfer transfer = None
        if kind == SEGMENT_DROPPED:
            self.mappings.pop(segment_id, None)
            return None
        cdef Segment segment = None if self.pool is None else self.pool.segments.get(segment_id)
        if segment is None or self.link not in segment.holders:  # evicted meanwhile
            return None
        if kind == SEGMENT_MAPPED or kind == SEGMENT_REFUSED:
            sequences = segment.unmapped[self.link]
            sequence = sequences.pop(0)
            if not sequences:
                del segment.unmapped[self.link]
            if kind == SEGMENT_REFUSED:
                self.share_after = now() + SHARE_RETRY_TIME / 1e6
                transfer = transfer_of(sequence, pieces_of(segment))
            elif segment.reader is not None:
                segment.close_descriptor()
        if kind != SEGMENT_MAPPED:
            segment.holders[self.link] -= 1
            if not segment.holders[self.link]:
                del segment.holders[self.link]
            segment.is_retired |= kind != SEGMENT_RELEASED
        self.pool.review(segment)
        drop_evicted(self.pool)
        return transfer

    cdef int close(self) except -1:
        self.share_after = INFINITY
        self.mappings.clear()
        if self.pool is not None:
            self.pool.forget_reader(self.link)
            drop_evicted(self.pool)
        return 0


cdef list pieces_of(Segment segment):
    cdef char* cursor = segment.data
    cdef list pieces = []
    cdef size_t size
    for size in segment.layout:
        pieces.append(window(segment, cursor, size))
        cursor += padded(size)
    return pieces


cdef int drop_evicted(SegmentPool pool) except -1:
    cdef Segment segment
    while pool.evicted:
        segment = pool.evicted.pop()
        (<Sequencer>segment.reader).signal(SEGMENT_DROPPED, segment.ref.id)
    return 0


def drop_idle_segments(SegmentPool pool not None):
    pool.evict_idle()
    drop_evicted(pool)
