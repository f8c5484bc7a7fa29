"""Messages to and from one incarnation of one peer.

The contract: its messages arrive in order, as a prefix of what it sent, and none after `close`.
Small parts ride in the frame. Large ones go through a shared segment or, failing that, in chunks
that take turns with other traffic; such a message *arrives* in order and is *completed* later.

Any thread may send. `receive` is for whichever thread drives the event loop, and runs no Python
code, since that may be a user's thread that takes signals.
"""

cimport cython
from libc.math cimport INFINITY
from libc.string cimport memcpy, memset

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport NO_WAIT
from rpcfast._transport.blocks cimport Block, allocate, data_of, form_of, size_of, window
from rpcfast._transport.channel cimport Outlet
from rpcfast._transport.copying cimport copy
from rpcfast._wire.frames cimport (
    CHUNK,
    CHUNK_BYTES,
    CHUNKS_TAKEN,
    FIRST_UPPER_KIND,
    IN_CHUNKS,
    IN_SEGMENT,
    INLINE,
    INLINE_BYTES,
    MAX_FRAME_BYTES,
    SEGMENT_DROPPED,
    SEGMENT_KEPT,
    SEGMENT_MAPPED,
    SEGMENT_REFUSED,
    SEGMENT_RELEASED,
    TRANSFER_ABORTED,
    WINDOW_BYTES,
    Part,
    SegmentRef,
)
from rpcfast._transport.libzmq cimport zmq_msg
from rpcfast._transport.message cimport decode, padded, transfer_of
from rpcfast._transport.segments cimport Mapping, map_segment

from rpcfast.errors import CallCancelled, MessageTooLarge, WorkerLost


cdef extern from "Python.h":
    bint PyGC_Disable()
    bint PyGC_Enable()

cdef double RETRY_SHARING_SECONDS = 10

FRAME_LIMIT = MAX_FRAME_BYTES


cdef class Inbox:
    """Takes a link's messages, on the thread that drives the loop."""

    cdef int arrived(self, Message message) except -1:
        """If `message.transfer` is set, parts are still on their way and `completed` follows."""
        return 0

    cdef int completed(self, Message message) except -1:
        return 0


cdef class Fanout:
    """Lets messages that have the same parts, for several links, share one copy of them."""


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


cdef int drop_evicted(SegmentPool segments) except -1:
    cdef Segment segment
    while segments.evicted:
        segment = segments.evicted.pop()
        (<Link>segment.reader).signal(SEGMENT_DROPPED, segment.ref.id)
    return 0


def drop_idle_segments(SegmentPool segments not None):
    segments.evict_idle()
    drop_evicted(segments)


@cython.final
cdef class Link(Channel):
    def __init__(self, Outlet outlet, str endpoint, list connections, uid, SegmentPool segments,
                 Scheduler loop):
        """`segments` is None for a peer with which memory cannot be shared."""
        super().__init__(outlet, endpoint, connections)
        self.uid, self.loop = uid, loop
        self.segments = segments
        self.share_after = INFINITY if segments is None else 0
        self.outgoing = []
        self.incoming = {}
        self.mappings = {}

    def is_sending(self):
        """Whether chunks are still to go, or a segment that ends with us is yet to be mapped."""
        return bool(self.outgoing) or (self.segments is not None and self.segments.awaits(self))

    def close(self, str reason not None):
        if self.closed_because is not None:
            return
        self.hang_up(reason)
        self.outgoing.clear()
        self.mappings.clear()
        if self.segments is not None:
            self.segments.forget_reader(self)
            drop_evicted(self.segments)
        for transfer_id in list(self.incoming):
            self.end_incoming(transfer_id, WorkerLost(reason))
        self.inbox = None

    cdef Transfer send(self, Header* header, bytes meta, bytes target, list parts, bint borrow,
                       Fanout fanout=None):
        """Send a message. Unless `borrow` is set, the parts may change once this returns.

        Returns the transfer, if chunks are left to send.
        """
        cdef size_t inline_size = 0, outside_size = 0, size
        cdef list outside = None
        cdef Segment segment = None
        cdef zmq_msg frame
        cdef Part* table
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
        if outside is not None:
            segment = self.share(outside, outside_size)
            if segment is not None:
                size += sizeof(SegmentRef)
            elif fanout is not None:
                outside = fanout.snapshot = fanout.snapshot or snapshot(outside)
            elif not borrow:
                outside = snapshot(outside)

        cdef char* cursor = self.begin(&frame, header, size)
        if meta is not None:
            cursor = put(cursor, <char*>meta, header.meta_size)
        if target is not None:
            cursor = put(cursor, <char*>target, header.target_size)
        table = <Part*>cursor
        cursor += len(parts) * sizeof(Part)
        inline_size = 0
        for part in parts:
            table[0] = Part(size_of(part), form_of(part), INLINE)
            if inline_size + table.size <= INLINE_BYTES:
                inline_size += table.size
                cursor = put(cursor, data_of(part), table.size)
            else:
                table.place = IN_CHUNKS if segment is None else IN_SEGMENT
            table += 1
        if segment is not None:
            put(cursor, &segment.ref, sizeof(SegmentRef))
            segment.transfer_id = self.commit(&frame)
            self.sent_bytes += outside_size
            return None
        cdef uint64_t sequence = self.commit(&frame)
        if outside is None or self.closed_because is not None:
            return None
        cdef Transfer transfer = transfer_of(sequence, outside)
        self.outgoing.append(transfer)
        self.send_chunks()
        if transfer.pieces is None:
            return None
        if not borrow:  # nobody may be waiting, and the rest goes as acknowledgements are read
            self.loop.wait_for(None, NO_WAIT)
        return transfer

    cdef Segment share(self, list pieces, size_t size):
        """Copy the pieces into a segment, if one is to be had."""
        if now() < self.share_after or self.closed_because is not None:
            return None
        cdef Segment segment = self.segments.take(self, size)
        drop_evicted(self.segments)
        if segment is None:
            return None
        cdef char* cursor = segment.data
        segment.since = INFINITY  # not to be evicted while the copy has the GIL released
        segment.layout = [size_of(piece) for piece in pieces]
        for piece in pieces:
            copy(cursor, data_of(piece), size_of(piece))
            cursor += padded(size_of(piece))
        segment.since = now()
        if self.closed_because is not None:
            self.segments.remove(segment)
        return segment

    cdef int send_chunks(self) except -1:
        if self.sending_chunks:  # on another thread, which will see what we came for
            return 0
        self.sending_chunks = True
        try:
            while self.outgoing and self.unacknowledged < WINDOW_BYTES:
                self.send_chunk(self.outgoing[0])
        finally:
            self.sending_chunks = False
        return 0

    cdef int send_chunk(self, Transfer transfer) except -1:
        cdef size_t size = min(transfer.left, <size_t>CHUNK_BYTES)
        cdef Header header
        cdef zmq_msg frame
        memset(&header, 0, sizeof(Header))
        header.kind = CHUNK
        header.id = transfer.id
        transfer.move(self.begin(&frame, &header, size), size, False)
        self.unacknowledged += size
        self.commit(&frame)
        if transfer in self.outgoing:  # unless it was aborted during the copy
            self.outgoing.remove(transfer)
            if transfer.left:
                self.outgoing.append(transfer)
        if not transfer.left:
            transfer.pieces = None
        return 0

    cdef int abort(self, Transfer transfer) except -1:
        if transfer in self.outgoing:
            self.outgoing.remove(transfer)
            self.signal(TRANSFER_ABORTED, transfer.id)
        transfer.pieces = None
        return 0

    cdef int receive(self, const char* data, size_t size) except -1:
        cdef Header header
        if self.closed_because is not None or self.garbled:
            return 0
        self.received_bytes += size
        # Python 3.11 collects garbage inside any allocation, and a finalizer that waited for a
        # reply here would stop the loop. Chunks allocate next to nothing, and release the GIL.
        cdef bint collecting = False
        try:
            if size < sizeof(Header):
                raise ValueError("the frame is cut short")
            memcpy(&header, data, sizeof(Header))
            if header.sequence != self.last_received + 1:
                raise ValueError(f"frame {header.sequence} came after {self.last_received}")
            self.last_received += 1
            if header.released:
                self.receive_signal(SEGMENT_RELEASED, header.released)
            if header.kind >= FIRST_UPPER_KIND:
                collecting = PyGC_Disable()
                self.receive_message(decode(data, size))
            elif header.kind == CHUNK:
                self.receive_chunk(header.id, data + sizeof(Header), size - sizeof(Header))
            else:
                self.receive_signal(header.kind, header.id)
        except Exception as error:
            # Going on after a gap would break the contract.
            self.garbled = True
            self.fault(f"a message from it could not be read ({error!r})")
        finally:
            if collecting:
                PyGC_Enable()
        return 0

    cdef int receive_message(self, Message message) except -1:
        cdef Mapping mapping = None
        if message.shared:
            mapping = self.mappings.get(message.ref.id)
            if mapping is None:
                mapping = None if self.segments is None else map_segment(&message.ref)
                if mapping is not None:
                    self.mappings[message.ref.id] = mapping
                self.signal(
                    SEGMENT_REFUSED if mapping is None else SEGMENT_MAPPED, message.ref.id
                )
        if mapping is not None:
            message.use_segment(self, mapping)
            self.received_bytes += message.size
        elif message.outside is not None:
            message.expect_chunks()
            if message.transfer is not None:
                self.incoming[message.header.sequence] = message
        if self.inbox is not None:
            self.inbox.arrived(message)
        return 0

    cdef int receive_chunk(self, uint64_t transfer_id, const char* data, size_t size) except -1:
        self.taken += size
        if self.taken >= CHUNK_BYTES:
            self.signal(CHUNKS_TAKEN, self.taken)
            self.taken = 0
        cdef Message message = self.incoming.get(transfer_id)
        if message is None:  # there was no memory for it, and its recipient has been told
            return 0
        cdef Transfer transfer = message.transfer
        if size > transfer.left:
            raise ValueError("a chunk overruns its message")
        transfer.move(<char*>data, size, True)
        if not transfer.left:
            self.end_incoming(transfer_id, None)
        return 0

    cdef int end_incoming(self, uint64_t transfer_id, object error) except -1:
        cdef Message message = self.incoming.pop(transfer_id, None)
        if message is None:
            return 0
        message.transfer = None
        message.arrived = now()
        if error is not None:
            message.error = error
            message.parts = None
        cdef bint collecting = PyGC_Disable()
        try:
            if self.inbox is not None:
                self.inbox.completed(message)
        finally:
            if collecting:
                PyGC_Enable()
        return 0

    cdef int receive_signal(self, int kind, uint64_t subject) except -1:
        if kind == CHUNKS_TAKEN:
            self.unacknowledged -= min(subject, self.unacknowledged)
            return self.send_chunks()
        if kind == TRANSFER_ABORTED:
            return self.end_incoming(subject, CallCancelled("The sender gave up half way."))
        if kind == SEGMENT_DROPPED:
            self.mappings.pop(subject, None)
            return 0
        if not SEGMENT_MAPPED <= kind <= SEGMENT_KEPT:
            raise ValueError(f"frames of kind {kind} are unknown")
        cdef Segment segment = None if self.segments is None else self.segments.find(self, subject)
        cdef char* cursor
        if segment is None:  # evicted meanwhile
            return 0
        if kind == SEGMENT_MAPPED:
            segment.close_descriptor()
            return 0
        if kind == SEGMENT_RELEASED:
            segment.in_use = False
            segment.since = now()
            return 0
        self.segments.remove(segment)
        if kind == SEGMENT_REFUSED:
            self.share_after = now() + RETRY_SHARING_SECONDS
            cursor = segment.data
            pieces = []
            for size in segment.layout:
                pieces.append(window(segment, cursor, size))
                cursor += padded(size)
            self.outgoing.append(transfer_of(segment.transfer_id, pieces))
            self.send_chunks()
        return drop_evicted(self.segments)
