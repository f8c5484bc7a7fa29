"""What the caller and the callee keep about one incarnation of another worker."""

from rpcfast.errors import WorkerLost


cdef class Peer:
    """`awaited` counts our calls to it that someone may wait for; `busy`, its calls that are
    queued or hold a thread here."""

    def __init__(self, Link link, uid, info, known_definitions):
        self.link = link
        self.info = info
        self.name = info.name
        self.rank = info.id
        self.uid = uid
        self.known_definitions = known_definitions
        self.nested_bytes = {}
        self.requests = {}
        self.unstarted = {}

    def mark_lost(self, str reason not None):
        self.lost_because = reason

    cpdef object lost_error(self, str what="The call"):
        reason = self.lost_because or "it is leaving the group"
        return WorkerLost(f"{what} failed because worker {self.name!r} is gone: {reason}.")

    cdef size_t in_flight(self, unsigned int depth) noexcept:
        """Bytes of our unanswered calls. Each depth of nesting has its own allowance, so a call
        never waits for room that is held by the calls which are waiting for it."""
        return self.nested_bytes.get(depth, 0) if depth else self.outer_bytes

    cdef int charge(self, unsigned int depth, long long size) except -1:
        if not depth:
            self.outer_bytes += size
            return 0
        size += self.nested_bytes.pop(depth, 0)
        if size:
            self.nested_bytes[depth] = size
        return 0
