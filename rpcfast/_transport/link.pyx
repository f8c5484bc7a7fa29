"""Messages to and from one incarnation of one peer.

The contract: its messages arrive in order, as a prefix of what it sent, and none after `close`.
Small parts go in the frame. Large ones go through a shared segment or, failing that, in chunks
that take turns with other traffic; such a message *arrives* in order and is *completed* later.

Any thread may send. Frames are delivered on whichever thread drives the event loop, which runs no
Python code meanwhile, since it may be a user's thread that takes signals.
"""

cimport cython
from libc.string cimport memcpy

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport NO_WAIT
from rpcfast._transport.shared_memory.blocks cimport (
    Block, allocate, data_of, form_of, size_of, window
)
from rpcfast._transport.channel cimport Channel
from rpcfast._transport.shared_memory.copying cimport copy, pause_collector, resume_collector
from rpcfast._transport.message cimport decode, padded, transfer_of
from rpcfast._transport.reader cimport Reader
from rpcfast._transport.shared_memory.segments cimport SegmentPool
from rpcfast._transport.sequencer cimport Draft
from rpcfast._transport.tuning cimport INLINE_BYTES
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
    SEGMENT_RELEASED,
    TRANSFER_ABORTED,
    Part,
    SegmentRef,
)

from rpcfast.errors import CallCancelled, MessageTooLarge, WorkerLost

FRAME_LIMIT = MAX_FRAME_BYTES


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
