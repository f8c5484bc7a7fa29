"""Numbered frames to and from one peer, each by the ring if it fits and else by ZeroMQ.

The receiver merges the two paths by number. A ring frame is visible before any later frame is
sent, so when the socket's next frame is early the missing ones are in the ring. When the ring's
next frame is early, it stays there until the socket has caught up. Nothing is ever set aside, and
what is delivered is always a prefix of what was sent.

Any thread may send; between `begin` and `commit` of a ring frame the runtime lock must be kept.
"""

from libc.string cimport memcpy, memset
from posix.unistd cimport write

from rpcfast._runtime.clock cimport now
from rpcfast._transport.channel cimport is_usable
from rpcfast._transport.libzmq cimport zmq
from rpcfast._transport.shared_memory.segments cimport Mapping, map_segment, open_pipe
from rpcfast._transport.tuning cimport RING_AFTER_FRAMES
from rpcfast._wire.frames cimport (
    ACKNOWLEDGE,
    CHUNK,
    LINK_NOTICE,
    PROBE,
    RING_ANSWERED,
    RING_OFFERED,
    Progress,
    RingOffer,
)
from rpcfast._wire.ring cimport DOORBELL_SLOTS
from rpcfast._wire.session cimport EARLY, NEXT, STALE
from rpcfast._wire.tuning cimport ACKNOWLEDGE_BYTES


cdef class Sequencer(Recipient):
    """A subclass gives the frames their meaning, in `deliver`."""

    def __init__(self, Channel channel not None, Reader reader not None, bint is_neighbour):
        self.channel, self.session, self.reader = channel, channel.session, reader
        self.sealed_session = Session()
        self.offer_ring_at = RING_AFTER_FRAMES if is_neighbour else 0

    @property
    def connected(self):
        return self.channel.connected

    def connect(self):
        self.channel.connect()

    def probe(self):
        """Ask the peer how far it has got. `take_progress` reads the answer."""
        self.send_unnumbered(PROBE)

    def resume(self):
        """A connection has been replaced. An acknowledgement may have gone with it."""
        self.send_unnumbered(ACKNOWLEDGE)
        self.probe()

    def take_progress(self, bytes frame not None):
        """False if the frame is something else."""
        cdef Progress progress
        if <size_t>len(frame) != sizeof(Progress):
            return False
        memcpy(&progress, <char*>frame, sizeof(Progress))
        try:
            self.session.acknowledge(progress.received, 0)
            self.sealed_session.acknowledge(progress.sealed_received, 0)
        except ValueError as error:
            self.fault(f"a message from it could not be read ({error!r})")
        self.acknowledged()
        return True

    def notify(self, bytes data not None):
        """Send bytes to the `on_notice` of the peer's control thread."""
        self.send_bytes(LINK_NOTICE, 0, <char*>data, len(data))

    cdef char* begin(self, Draft* draft, const Header* header, size_t size,
                     bint may_use_ring) except NULL:
        """Start a frame with `size` bytes after its header, and return where they go."""
        cdef char* data = NULL
        draft.size = sizeof(Header) + size
        if may_use_ring and self.outgoing_ring is not None and is_usable(self.channel.socket):
            try:
                data = self.outgoing_ring.reserve(draft.size)
            except ValueError as error:
                self.fault(f"the memory shared with it was damaged ({error})")
        draft.in_ring = data != NULL
        if data == NULL:
            if zmq.msg_init_size(&draft.message, draft.size) < 0:
                raise MemoryError()
            data = <char*>zmq.msg_data(&draft.message)
        draft.header = <Header*>memcpy(data, header, sizeof(Header))
        return data + sizeof(Header)

    cdef uint64_t commit(self, Draft* draft, double time) except? 0:
        """Send a frame and return its number. See `Session.retain` for `time`."""
        cdef uint64_t sequence = self.session.number()
        draft.header.sequence, draft.header.acknowledged = sequence, self.session.received
        self.unacknowledged_bytes = 0
        self.sent_bytes += draft.size
        if not draft.in_ring:
            self.channel.send(&draft.message, sequence, time)
            return sequence
        self.outgoing_ring.publish(draft.size)
        if self.doorbell.ring(self.outgoing_slot):
            write(self.wake_pipe.descriptor, b"!", 1)  # if it is full, it wakes the reader anyway
        self.ring_frames += 1
        return sequence

    cdef int send_bytes(self, int kind, uint64_t subject, const void* data, size_t size) except -1:
        cdef Draft draft
        cdef Header header
        memset(&header, 0, sizeof(Header))
        header.kind, header.id = kind, subject
        cdef char* target = self.begin(&draft, &header, size, True)
        if size:
            memcpy(target, data, size)
        self.commit(&draft, 0)
        return 0

    cdef int signal(self, int kind, uint64_t subject) except -1:
        """Send a frame that is only a header."""
        return self.send_bytes(kind, subject, NULL, 0)

    cdef int send_unnumbered(self, int kind) except -1:
        cdef Header header
        memset(&header, 0, sizeof(Header))
        header.kind, header.acknowledged = kind, self.session.received
        header.id = self.sealed_session.received
        if kind == ACKNOWLEDGE:
            self.unacknowledged_bytes = 0
        return self.channel.send_unnumbered(&header, -1 if kind == PROBE else 0)

    cdef int fault(self, str reason) except -1:
        """Going on after a frame that made no sense would break the contract."""
        if not self.is_faulty and self.closed_because is None:
            self.is_faulty, self.outgoing_ring = True, None
            self.channel.socket.mailbox.post(self.channel.socket.on_fault, (self, reason))
        return 0

    cdef int hang_up(self, object reason) except -1:
        self.closed_because = reason
        self.outgoing_ring = self.doorbell = self.wake_pipe = None
        close_incoming_ring(self)
        self.channel.close()
        return 0

    cdef int deliver(self, const Header* header, const char* data, size_t size) except -1:
        """The next frame. `data` and `size` include the header."""
        return 0

    cdef int acknowledged(self) except -1:
        """Retained frames have been let go."""
        return 0

    cdef bytes take_frame(self, uint32_t epoch, const char* data, size_t size):
        if self.closed_because is not None or self.is_faulty or not self.session.admits(epoch):
            return None
        try:
            return receive_from_socket(self, epoch, data, size)
        except Exception as error:
            self.fault(f"a message from it could not be read ({error!r})")
        return None

    cdef bytes ask_to_reconnect(self, uint32_t epoch):
        """The answer to a frame that shows a connection to have lost or changed others."""
        if self.refused_epoch == <uint64_t>epoch + 1:
            return None
        self.refused_epoch = <uint64_t>epoch + 1
        return b""

    cdef bint has_unread(self) noexcept:
        return self.incoming_ring is not None and self.incoming_ring.has_unread()

    cdef bint read_ring(self) except -1:
        cdef Ring ring = self.incoming_ring  # it must outlast a `hang_up` on another thread
        cdef Header header
        cdef const char* data
        cdef size_t size = 0
        if ring is None or self.is_faulty:
            return False
        try:
            data = ring.peek(&size)
            if data == NULL:
                return False
            read_header(&header, data, size)
            if self.session.classify(header.sequence) == STALE:
                raise ValueError(f"the ring repeated frame {header.sequence}")
            if self.session.classify(header.sequence) == EARLY:
                return False
            accept(self, &header, data, size)
            ring.consume(size)
        except Exception as error:
            self.fault(f"a message from it could not be read ({error!r})")
        return True


cdef inline int read_header(Header* header, const char* data, size_t size) except -1:
    if size < sizeof(Header):
        raise ValueError("the frame is cut short")
    memcpy(header, data, sizeof(Header))
    return 0


cdef bytes receive_from_socket(Sequencer self, uint32_t epoch, const char* data, size_t size):
    cdef Header header
    cdef Progress progress
    read_header(&header, data, size)
    if self.incoming_ring is not None:
        self.reader.mark_ready(self.incoming_slot)
    if header.kind <= PROBE:
        if header.kind < ACKNOWLEDGE or header.sequence:
            raise ValueError("the header makes no sense")
        self.session.acknowledge(header.acknowledged, now() if header.kind == ACKNOWLEDGE else 0)
        self.sealed_session.acknowledge(header.id, now() if header.kind == ACKNOWLEDGE else 0)
        self.acknowledged()
        if header.kind != PROBE:
            return None
        progress = Progress(self.session.received, self.sealed_session.received, 0)
        return (<char*>&progress)[:sizeof(Progress)]
    while self.session.classify(header.sequence) == EARLY and self.read_ring():
        pass
    if self.is_faulty:
        return None
    if self.session.classify(header.sequence) == EARLY:
        return self.ask_to_reconnect(epoch)
    if self.session.classify(header.sequence) == NEXT and self.closed_because is None:
        self.unacknowledged_bytes += size
        accept(self, &header, data, size)
        if header.kind == CHUNK or self.unacknowledged_bytes >= ACKNOWLEDGE_BYTES:
            self.send_unnumbered(ACKNOWLEDGE)
        if self.session.received == self.offer_ring_at:
            offer_ring(self)
    return None


cdef int accept(Sequencer self, const Header* header, const char* data, size_t size) except -1:
    self.session.accept()
    self.received_bytes += size
    if header.kind == RING_OFFERED:
        map_ring(self, data + sizeof(Header), size - sizeof(Header))
    elif header.kind == RING_ANSWERED:
        if not header.id:
            close_incoming_ring(self)
        elif self.ring_memory is not None:
            self.ring_memory.close_descriptor()
    elif header.kind == LINK_NOTICE:
        notice = self, (data + sizeof(Header))[:size - sizeof(Header)]
        self.channel.socket.mailbox.post(self.channel.socket.on_notice, notice)
    else:
        self.deliver(header, data, size)
    if self.session.oldest is not None and header.acknowledged >= self.session.oldest.sequence:
        self.session.acknowledge(header.acknowledged, 0)
        self.acknowledged()
    return 0


cdef int offer_ring(Sequencer self) except -1:
    """The reader makes the ring, so that it alone decides how much memory its rings take."""
    cdef RingOffer offer
    if self.closed_because is not None:
        return 0
    self.ring_memory = self.reader.open_ring(self, &offer)
    if self.ring_memory is not None:
        self.incoming_slot = offer.slot
        self.incoming_ring = Ring(self.ring_memory)
        self.send_bytes(RING_OFFERED, 0, &offer, sizeof(offer))
    return 0


cdef int map_ring(Sequencer self, const char* data, size_t size) except -1:
    cdef RingOffer offer
    cdef Mapping ring = None, doorbell = None
    if size != sizeof(offer):
        raise ValueError("the offer of a ring has the wrong size")
    memcpy(&offer, data, size)
    if offer.slot >= DOORBELL_SLOTS or self.outgoing_ring is not None:
        raise ValueError("the offer of a ring makes no sense")
    if self.reader.doorbell_memory is not None:  # or else shared memory is turned off here
        ring, doorbell = map_segment(&offer.ring), map_segment(&offer.doorbell)
    if ring is not None and doorbell is not None:
        self.wake_pipe = open_pipe(&offer.wake_pipe)
    self.signal(RING_ANSWERED, self.wake_pipe is not None)
    if self.wake_pipe is not None:
        ring.stop_tracking()
        doorbell.stop_tracking()
        self.doorbell, self.outgoing_slot = Doorbell(doorbell), offer.slot
        self.outgoing_ring = Ring(ring)
    return 0


cdef int close_incoming_ring(Sequencer self) except -1:
    if self.ring_memory is not None:
        self.reader.close_ring(self.incoming_slot)
        self.incoming_ring = self.ring_memory = None
    return 0
