"""Messages to and from one incarnation of one peer.

The contract: its messages arrive in order, as a prefix of what it sent, and none after `close`.
Small parts go in the frame. Large ones go through a shared segment or, failing that, in chunks
that take turns with other traffic; such a message *arrives* in order and is *completed* later.

Any thread may send. Frames are delivered on whichever thread drives the event loop, which runs no
Python code meanwhile, since it may be a user's thread that takes signals.
"""

cimport cython
from libc.math cimport INFINITY
from libc.string cimport memcpy

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport NO_WAIT
from rpcfast._transport.channel cimport Channel
from rpcfast._transport.message cimport decode, padded, transfer_of
from rpcfast._transport.reader cimport Reader
from rpcfast._transport.sequencer cimport Draft
from rpcfast._transport.shared_memory.blocks cimport (
    Block, allocate, copy, data_of, form_of, pause_collector, resume_collector, size_of, window
)
from rpcfast._transport.shared_memory.segments cimport Mapping, map_segment
from rpcfast._transport.tuning cimport INLINE_BYTES, SHARE_RETRY_TIME
from rpcfast._wire.tuning cimport ACKNOWLEDGE_BYTES
from rpcfast._wire.frames cimport (
    CHUNK,
    FIRST_UPPER_KIND,
    IN_CHUNKS,
    IN_SEGMENT,
    INLINE,
    MAX_FRAME_BYTES,
    SEGMENT_DROPPED,
    SEGMENT_MAPPED,
    SEGMENT_REFUSED,
    SEGMENT_RELEASED,
    SEGMENT_TRIMMED,
    TRANSFER_ABORTED,
    Part,
    SegmentRef,
)

import struct

from rpcfast.errors import CallCancelled, MessageTooLarge, WorkerLost

FRAME_LIMIT = MAX_FRAME_BYTES
cdef object SPAN = struct.Struct("<QQ")


cdef class Inbox:
    """Takes a link's messages, on the thread that drives the loop."""

    cdef int arrived(self, Message message) except -1:
        """If `message.transfer` is set, parts are still on their way and `completed` follows."""
        return 0

    cdef int completed(self, Message message) except -1:
        return 0


@cython.final
@cython.no_gc
cdef class Fanout:
    """Lets messages that have the same parts, for several links, share one copy of them."""

    def __dealloc__(self):
        if self.segment is not None:
            self.segment.writers -= 1


cdef inline char* put(char* cursor, const void* data, size_t size) noexcept:
    if size:
        memcpy(cursor, data, size)
    return cursor + size


cdef list snapshot(list pieces):
    cdef size_t size = 0
    cdef list copies = []
    for piece in pieces:
        if type(piece) is not bytes:
            size += size_of(piece)
    cdef Block block = allocate(size)
    cdef char* cursor = block.data
    for piece in pieces:
        if type(piece) is not bytes:
            copy(cursor, data_of(piece), size_of(piece))
            piece = window(block, cursor, size_of(piece))
            cursor += size_of(piece)
        copies.append(piece)
    return copies


@cython.final
cdef class Link(ChunkSink):
    def __init__(self, Channel channel, Reader reader, uid, SegmentPool segments,
                 bint wants_sealing, Scheduler loop):
        """`segments` is None for a peer with which memory cannot be shared."""
        super().__init__(channel, reader, segments is not None)
        self.uid, self.loop, self.name = uid, loop, ""
        self.chunks = ChunkSender(self, wants_sealing)
        self.sharing = Sharing(self, segments)
        self.incoming = {}

    def is_sending(self):
        """Whether closing now could lose something that was sent."""
        if self.closed_because is not None:
            return False
        return bool(
            self.chunks.transfers
            or self.sealed_session.retained_bytes
            or self.session.retained_bytes > ACKNOWLEDGE_BYTES  # less may get no answer for a while
            or (self.channel.is_down and self.session.retained_bytes)
            or (self.sharing.pool is not None and self.sharing.pool.awaits(self))
        )

    def close(self, str reason not None):
        if self.closed_because is not None:
            return
        self.hang_up(reason)
        self.chunks.transfers.clear()
        self.chunks.cipher = None
        self.early_chunks.clear()
        self.sharing.close()
        for transfer_id in list(self.incoming):
            self.end_incoming(transfer_id, WorkerLost(reason, worker=self.name))
        self.inbox = None

    cdef Transfer send(self, Header* header, bytes meta, bytes target, list parts, bint borrow,
                       Fanout fanout=None):
        """Send a message. Unless `borrow` is set, the parts may change once this returns.

        Returns the transfer, if chunks are left to send.
        """
        cdef size_t inline_size = 0, outside_size = 0, size
        cdef list outside = None
        cdef Segment segment = None
        header.meta_size = 0 if meta is None else min(len(meta), <Py_ssize_t>MAX_FRAME_BYTES)
        header.target_size = 0 if target is None else len(target)
        header.part_count = len(parts)
        for part in parts:
            if inline_size + size_of(part) <= INLINE_BYTES:
                inline_size += size_of(part)
            else:
                if outside is None:
                    outside = []
                outside.append(part)
                outside_size += padded(size_of(part))
        size = header.meta_size + header.target_size + len(parts) * sizeof(Part) + inline_size
        if size + sizeof(Header) + sizeof(SegmentRef) > MAX_FRAME_BYTES:
            raise MessageTooLarge("The message holds too many arrays, references or events.")
        if outside is None:
            send_frame(self, header, meta, target, parts, size, None)
            return None

        if now() >= self.sharing.share_after:
            if fanout is None:
                segment = self.sharing.write(outside, outside_size, False)
            elif (segment := fanout.segment) is None:
                segment = fanout.segment = self.sharing.write(outside, outside_size, True)
        if segment is not None:
            try:
                send_frame(self, header, meta, target, parts, size + sizeof(SegmentRef), segment)
            finally:
                segment.writers -= fanout is None
                self.sharing.pool.review(segment)
            self.sent_bytes += outside_size
            return None

        if fanout is not None:
            outside = fanout.snapshot = fanout.snapshot or snapshot(outside)
        elif not borrow:
            outside = snapshot(outside)
        cdef Transfer transfer = transfer_of(0, outside)
        transfer.id = send_frame(self, header, meta, target, parts, size, None)
        transfer.last_frame = transfer.id
        if self.closed_because is not None:
            return None
        self.chunks.add(transfer)
        if transfer.pieces is None:
            return None
        if not borrow:  # nobody may be waiting, and the rest goes as acknowledgements are read
            self.loop.wait_for(None, NO_WAIT)
        return transfer

    cdef int abort(self, Transfer transfer) except -1:
        return self.chunks.abort(transfer)

    cdef int acknowledged(self) except -1:
        return self.chunks.send() if self.chunks.transfers else 0

    cdef int deliver(self, const Header* header, const char* data, size_t size) except -1:
        cdef Transfer refused
        if header.released:
            self.sharing.take_signal(SEGMENT_RELEASED, header.released)
        if header.kind >= FIRST_UPPER_KIND:
            receive_message(self, data, size)
        elif header.kind == CHUNK:
            self.take_chunk(header.id, data + sizeof(Header), size - sizeof(Header))
        elif header.kind == TRANSFER_ABORTED:
            self.end_incoming(header.id, CallCancelled("The sender gave up half way."))
        elif SEGMENT_MAPPED <= header.kind <= SEGMENT_DROPPED:
            refused = self.sharing.take_signal(header.kind, header.id)
            if refused is not None:
                self.chunks.add(refused)
        elif header.kind == SEGMENT_TRIMMED:
            spans = list(SPAN.iter_unpack(data[sizeof(Header):size]))
            self.sharing.take_signal(SEGMENT_TRIMMED, header.id, spans)
        else:
            raise ValueError(f"frames of kind {header.kind} are unknown")
        return self.take_early_chunks() if self.early_chunks else 0

    cdef Transfer incoming_transfer(self, uint64_t transfer_id):
        cdef Message message = self.incoming.get(transfer_id)
        return None if message is None else message.transfer

    cdef int take_chunk(self, uint64_t transfer_id, const char* data, size_t size) except -1:
        cdef Transfer transfer = self.incoming_transfer(transfer_id)
        if transfer is None:  # it was aborted or found no memory, and its recipient has been told
            return 0
        if size > transfer.left:
            raise ValueError("a chunk overruns its message")
        transfer.move(<char*>data, size, True)
        return 0 if transfer.left else self.end_incoming(transfer_id, None)

    cdef int end_incoming(self, uint64_t transfer_id, object error) except -1:
        cdef Message message = self.incoming.pop(transfer_id, None)
        if message is None:
            return 0
        message.transfer = None
        message.arrived = now()
        if error is not None:
            message.error = error
            message.parts = None
        return 0 if self.inbox is None else self.inbox.completed(message)


cdef uint64_t send_frame(Link link, Header* header, bytes meta, bytes target, list parts,
                         size_t size, Segment segment) except? 0:
    cdef Draft draft
    cdef size_t inline_size = 0
    cdef Part entry
    cdef char* cursor = link.begin(&draft, header, size, True)
    if meta is not None:
        cursor = put(cursor, <char*>meta, header.meta_size)
    if target is not None:
        cursor = put(cursor, <char*>target, header.target_size)
    cdef char* table = cursor
    cursor += len(parts) * sizeof(Part)
    for part in parts:
        entry = Part(size_of(part), form_of(part), INLINE)
        if inline_size + entry.size <= INLINE_BYTES:
            inline_size += entry.size
            cursor = put(cursor, data_of(part), entry.size)
        else:
            entry.place = IN_CHUNKS if segment is None else IN_SEGMENT
        table = put(table, &entry, sizeof(Part))
    if segment is None:
        return link.commit(&draft, 0)
    put(cursor, &segment.ref, sizeof(SegmentRef))
    cdef bint is_paused = pause_collector()  # a finalizer could let the answer be read
    try:
        link.sharing.sent(segment, link.commit(&draft, 0))
    finally:
        if is_paused:
            resume_collector()
    return 0


cdef int receive_message(Link link, const char* data, size_t size) except -1:
    cdef Message message = decode(data, size)
    if message.shared and link.sharing.map(message):
        link.received_bytes += message.size
    elif message.outside is not None:
        message.expect_chunks()
        if message.transfer is not None:
            link.incoming[message.header.sequence] = message
    return 0 if link.inbox is None else link.inbox.arrived(message)


@cython.final
cdef class Sharing:
    """A link's large parts by way of shared segments, and the signals by which the writer learns
    when it may write again. `pool` is None for a peer with which memory cannot be shared."""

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

    cdef Transfer take_signal(self, int kind, uint64_t segment_id, list spans=None):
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
            if kind == SEGMENT_TRIMMED:
                segment.kept = (segment.kept or []) + spans
            elif kind != SEGMENT_RELEASED:
                segment.is_retired = True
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
