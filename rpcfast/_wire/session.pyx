"""The part of a link that outlives its connections. No sockets, threads or clocks.

The sender numbers its frames, and retains those that it gave to a connection until they are
acknowledged. On a new connection, which has a higher epoch, it sends all of them again in order.
The receiver accepts only the frame after the last one that it accepted, and acknowledges only what
it has accepted. So whatever a connection loses or repeats, frames are accepted once and in order,
and the one that the receiver needs next is always still retained. The two directions are
independent, so it does not matter who notices a break first.

The window for chunks is twice what the path holds: the delivery rate times the least delay seen.
While the window is the limit, that doubles it with each round trip.
"""

cimport cython
from libc.math cimport INFINITY

from rpcfast._wire.tuning cimport (
    BASE_WINDOW_BYTES,
    CHUNK_MILLISECONDS,
    MAX_CHUNK_BYTES,
    MAX_WINDOW_BYTES,
    MIN_CHUNK_BYTES,
)

CLASSES = {"next": NEXT, "stale": STALE, "early": EARLY}


@cython.no_gc
cdef class Retained:
    """A frame that may have to be sent again. A subclass holds its bytes."""


@cython.final
cdef class Session:
    def __cinit__(self):
        self.window, self.chunk_bytes = BASE_WINDOW_BYTES, MIN_CHUNK_BYTES
        self.least_delay = INFINITY

    def __dealloc__(self):
        while self.oldest is not None:  # or a long list would overflow the stack
            self.oldest = self.oldest.next

    cpdef uint64_t number(self) noexcept:
        """The sequence number of a new frame."""
        self.sent += 1
        return self.sent

    cpdef int retain(self, Retained frame, uint64_t sequence, size_t size, double time) except -1:
        """With a `time` other than 0, the frame's round trip will pace the window."""
        frame.sequence, frame.size = sequence, size
        frame.sent_at, frame.delivered_before = time, self.delivered
        if self.oldest is None:
            self.oldest = frame
        else:
            self.newest.next = frame
        self.newest = frame
        self.retained_bytes += size
        return 0

    def retained(self):
        """What a new connection must carry first."""
        cdef Retained frame = self.oldest
        cdef list frames = []
        while frame is not None:
            frames.append(frame)
            frame = frame.next
        return frames

    cpdef int acknowledge(self, uint64_t sequence, double time) except -1:
        """`time` is 0 if the acknowledgement may have been put off."""
        cdef Retained frame
        if sequence > self.sent:
            raise ValueError(f"frame {sequence} was acknowledged before it was sent")
        self.acknowledged = max(self.acknowledged, sequence)
        while self.oldest is not None and self.oldest.sequence <= sequence:
            frame = self.oldest
            self.oldest, frame.next = frame.next, None
            self.retained_bytes -= frame.size
            self.delivered += frame.size
            if time > frame.sent_at > 0:
                self.measure(frame, time)
        if self.oldest is None:
            self.newest = None
        return 0

    cdef void measure(self, Retained frame, double time) noexcept:
        cdef double delay = time - frame.sent_at
        cdef double rate = (self.delivered - frame.delivered_before) / delay
        self.least_delay = min(self.least_delay, delay)
        # A short transfer says little about the path, so the window shrinks only slowly.
        cdef double window = max(
            BASE_WINDOW_BYTES + 2 * rate * self.least_delay, self.window * 0.99
        )
        self.window = <size_t>min(window, <double>MAX_WINDOW_BYTES)
        cdef double chunk = max(rate * CHUNK_MILLISECONDS / 1e3, <double>MIN_CHUNK_BYTES)
        self.chunk_bytes = <size_t>min(chunk, <double>MAX_CHUNK_BYTES)

    cpdef bint admits(self, uint32_t epoch) noexcept:
        """Whether a connection is the peer's latest. Its first frame makes it that."""
        if epoch < self.peer_epoch:
            return False
        self.peer_epoch = epoch
        return True

    cpdef int classify(self, uint64_t sequence) noexcept:
        if sequence == self.received + 1:
            return NEXT
        return STALE if sequence <= self.received else EARLY

    cpdef void accept(self) noexcept:
        self.received += 1
