"""Reads frames from the incoming socket and from the rings, and gives each to its recipient.

The loop lets one thread read at a time. The runtime lock guards all state.
"""

cimport cython
from libc.string cimport memcmp, memcpy
from posix.unistd cimport read

from rpcfast._runtime.clock cimport now
from rpcfast._transport.libzmq cimport (
    DONTWAIT,
    SNDMORE,
    handle_of,
    receive,
    send_bytes,
    zmq,
    zmq_msg,
)
from rpcfast._transport.shared_memory.segments cimport new_pipe, new_segment
from rpcfast._transport.tuning cimport (
    LARGE_RING_BYTES,
    LARGE_RINGS,
    REJECTION_TIME,
    SMALL_RING_BYTES,
    SOCKET_TIME,
)
from rpcfast._wire.frames cimport SENDER_BYTES, ConnectionId
from rpcfast._wire.ring cimport DOORBELL_SLOTS, RING_HEADER_BYTES

from zmq import FD


cdef extern from *:
    int trailing_zeros "__builtin_ctzll"(unsigned long long value)


cdef class Recipient:
    """Takes one sender's frames. This may be on a user's thread, so it runs no Python code."""

    cdef bytes take_frame(self, uint32_t epoch, const char* data, size_t size):
        """Take a frame from the socket. What is returned is sent back on the same connection."""
        return None

    cdef bint read_ring(self) except -1:
        """Take one frame from the ring, if there is one that can be taken."""
        return False

    cdef bint has_unread(self) noexcept:
        return False


@cython.final
cdef class Rejection(Recipient):
    """Answers a lost peer with the news of its loss."""

    cdef bytes answer
    cdef double answered_at
    cdef uint32_t answered_epoch

    def __init__(self, bytes answer not None):
        self.answer = answer

    cdef bytes take_frame(self, uint32_t epoch, const char* data, size_t size):
        if epoch == self.answered_epoch and now() - self.answered_at < REJECTION_TIME / 1e6:
            return None
        self.answered_at, self.answered_epoch = now(), epoch
        return self.answer


@cython.final
cdef class Reader:
    def __init__(self, socket, bint with_rings):
        self.socket = socket
        self.signal_fd = socket.getsockopt(FD)
        self.recipients = {}
        self.slots = [None] * DOORBELL_SLOTS
        self.wake_pipe = new_pipe() if with_rings else None
        self.doorbell_memory = None if self.wake_pipe is None else new_segment(sizeof(uint64_t))
        memory = bytearray(8) if self.doorbell_memory is None else self.doorbell_memory
        self.doorbell = Doorbell(memory)

    def start(self):
        self.handle = handle_of(self.socket)

    def pause(self):
        """Until `start`, so that Python code may use the socket. The loop must read afterwards."""
        self.handle = NULL

    def detach(self):
        """Never read again. A forked child must not touch its parent's doorbell either."""
        self.handle = NULL
        if self.doorbell_memory is not None:
            self.doorbell_memory.close_descriptor()

    def close_wake_pipe(self):
        """Once no thread can be polling it."""
        if self.wake_pipe is not None:
            self.wake_pipe.close_descriptor()

    def route(self, bytes sender not None, Recipient recipient):
        """Give this sender's frames to a recipient, or with None drop them."""
        self.recipients.pop(sender, None)
        if recipient is not None:
            self.recipients[sender] = recipient
        self.last_recipient = None

    def send_back(self, bytes sender not None, uint32_t epoch, bytes frame not None):
        """Send a frame against the flow of a peer's data connection, if that is still there.

        This may swallow the socket's signal, so the loop must read afterwards.
        """
        cdef ConnectionId name
        memcpy(name.sender, <char*>sender, min(len(sender), <Py_ssize_t>SENDER_BYTES))
        name.epoch, name.index = epoch, 0
        answer(self, &name, frame)

    cdef void refresh(self, double time) noexcept:
        """Find out what there is to read. Call it before each batch."""
        if time - self.armed_at > SOCKET_TIME / 1e6:
            self.is_armed = False
        if self.handle != NULL:
            self.ready |= self.doorbell.take()

    cdef bint has_input(self) noexcept nogil:
        """Otherwise the doorbell or the socket's descriptor will tell of the next frame."""
        return self.handle != NULL and (self.ready != 0 or not self.is_armed)

    cdef void empty_wake_pipe(self) noexcept:
        """Only the driver may, before it looks at the doorbell: another could take its byte."""
        cdef char scrap[256]
        if self.was_woken:
            self.was_woken = False
            read(self.wake_pipe.descriptor, scrap, sizeof(scrap))

    cdef bint read_one(self) except -1:
        """Read a frame, from the rings and the socket in turn. False if there is none."""
        if self.handle == NULL:
            return False
        if not self.since_ring and not self.is_armed and self.read_socket():
            return True
        return self.read_rings() or (not self.is_armed and self.read_socket())

    cdef bint read_rings(self) except -1:
        cdef uint64_t later, bit
        cdef Recipient recipient
        while self.ready:
            later = self.ready >> self.last_slot >> 1 << self.last_slot << 1
            self.last_slot = trailing_zeros(later or self.ready)
            bit = <uint64_t>1 << self.last_slot
            recipient = <Recipient>self.slots[self.last_slot]
            if recipient is not None and recipient.read_ring():
                if not recipient.has_unread():
                    self.ready &= ~bit
                self.since_ring = 0
                return True
            self.ready &= ~bit
        return False

    cdef bint read_socket(self) except -1:
        cdef zmq_msg route, frame
        cdef ConnectionId name
        if self.handle == NULL:
            return False
        zmq.msg_init(&route)
        zmq.msg_init(&frame)
        try:
            if receive(self.handle, &route, DONTWAIT) < 0:
                self.is_armed, self.armed_at = True, now()
                return False
            while receive(self.handle, &frame, DONTWAIT) == 0 and zmq.msg_more(&frame):
                pass
            self.since_ring += 1
            if zmq.msg_size(&route) == sizeof(name):
                memcpy(&name, zmq.msg_data(&route), sizeof(name))
                dispatch(self, &name, <char*>zmq.msg_data(&frame), zmq.msg_size(&frame))
        finally:
            zmq.msg_close(&route)
            zmq.msg_close(&frame)
        return True

    cdef Segment open_ring(self, Recipient recipient, RingOffer* offer):
        """Make the memory of a ring that a neighbour is to write to, or return None."""
        cdef int slot = 0
        while slot < DOORBELL_SLOTS and self.slots[slot] is not None:
            slot += 1
        if self.doorbell_memory is None or slot == DOORBELL_SLOTS:
            return None
        cdef size_t size = LARGE_RING_BYTES if slot < LARGE_RINGS else SMALL_RING_BYTES
        cdef Segment memory = new_segment(RING_HEADER_BYTES + size)
        if memory is not None:
            self.slots[slot] = recipient
            offer.ring, offer.doorbell, offer.slot = memory.ref, self.doorbell_memory.ref, slot
            offer.wake_pipe = self.wake_pipe.ref
        return memory

    cdef int close_ring(self, int slot) except -1:
        self.slots[slot] = None
        return 0

    cdef void mark_ready(self, int slot) noexcept:
        self.ready |= <uint64_t>1 << slot

    cdef bint find_unread(self) except -1:
        """Look at the rings themselves: a writer may have died before it rang the doorbell."""
        cdef int slot
        for slot in range(DOORBELL_SLOTS):
            if self.slots[slot] is not None and (<Recipient>self.slots[slot]).has_unread():
                self.mark_ready(slot)
        return self.ready != 0


cdef int dispatch(Reader reader, ConnectionId* name, const char* data, size_t size) except -1:
    cdef Recipient recipient = reader.last_recipient
    if recipient is None or memcmp(name.sender, <char*>reader.last_sender, SENDER_BYTES):
        reader.last_sender = name.sender[:SENDER_BYTES]
        recipient = reader.last_recipient = reader.recipients.get(reader.last_sender)
        if recipient is None:
            return 0
    frame = recipient.take_frame(name.epoch, data, size)
    return 0 if frame is None else answer(reader, name, frame)


cdef int answer(Reader reader, ConnectionId* name, bytes frame) except -1:
    if reader.handle != NULL:
        send_bytes(reader.handle, name, sizeof(ConnectionId), SNDMORE)
        send_bytes(reader.handle, <char*>frame, len(frame), 0)
        reader.is_armed = False
    return 0
