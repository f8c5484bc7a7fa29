"""The limit on running handlers, for threads that already have one to run.

A handler runs under one of `handler_limit` permits, and returns it while it waits on a future. Two
kinds of thread wait here for a permit: one whose handler resumes, and a pinned thread with a task.
A returned permit is handed to a waiter directly, so no queued call can take it first. The GIL
guards all state.
"""

cimport cython

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport Latch
from rpcfast._runtime.tuning cimport COMPUTING_STALLS, SHORTEST_STALL_MS, STALL_MS

from collections import deque


@cython.final
cdef class Applicant(Latch):
    cdef int lane
    cdef unsigned long long ticket
    cdef bint is_granted


cdef class Permits:
    """The base of the thread pool."""

    def __cinit__(self):
        self.resuming, self.starting = deque(), deque()

    cdef int free_permits(self) noexcept:
        return self.handler_limit - self.running[OUTER] - self.running[NESTED]

    cdef int permit_to_resume(self, int lane) except -1:
        """Wait ahead of all new calls, but not for handlers that make no progress."""
        cdef Applicant applicant = Applicant.__new__(Applicant)
        applicant.lane = lane
        self.resuming.append(applicant)
        self.permit_waiters += 1
        self.grant_permits()
        while not applicant.is_granted:
            if self.resuming[0] is not applicant:
                applicant.pass_through(3600)
            elif has_stalled(self, applicant):
                self.stall_seconds = max(self.stall_seconds / 2, SHORTEST_STALL_MS * 1e-3)
                self.stalled_at = now()
                grant_first(self, self.resuming)
        return 0

    cdef int permit_to_start(self, int lane, unsigned long long ticket) except -1:
        if not self.permit_waiters and self.free_permits() > 1:
            self.running[lane] += 1
            return 0
        cdef Applicant applicant = Applicant.__new__(Applicant)
        applicant.lane, applicant.ticket = lane, ticket
        self.starting.append(applicant)
        self.permit_waiters += 1
        self.grant_permits()
        while not applicant.is_granted:
            applicant.pass_through(3600)
        return 0

    cdef int grant_permits(self) except -1:
        """Call it whenever a permit has been returned and someone waits."""
        while self.permit_waiters and (self.closed or self.free_permits() > 0):
            if self.resuming:
                self.stalled_at = 0
                grant_first(self, self.resuming)
            elif self.closed or self.is_next_to_start((<Applicant>self.starting[0]).ticket):
                grant_first(self, self.starting)
            else:
                break
        return 0

    cdef bint is_next_to_start(self, unsigned long long ticket) except -1:
        return True

    cdef double handlers_cpu_seconds(self) except -1:
        return 0


cdef int grant_first(Permits permits, object queue) except -1:
    cdef Applicant applicant = queue.popleft()
    permits.permit_waiters -= 1
    permits.running[applicant.lane] += 1
    applicant.is_granted = True
    applicant.open()
    if queue is permits.resuming and queue:
        (<Applicant>queue[0]).open()  # the first in line is the one that looks for a stall
    return 0


cdef bint has_stalled(Permits permits, Applicant first) except -1:
    """Wait, and say whether the running handlers neither ended, nor waited, nor computed."""
    cdef double used
    cdef int _period
    if not permits.stalled_at or now() - permits.stalled_at > 2 * STALL_MS * 1e-3:
        permits.stall_seconds = STALL_MS * 1e-3
    cdef double period = permits.stall_seconds
    for _period in range(COMPUTING_STALLS):
        if first.pass_through(0.9 * period):
            return False
        used = permits.handlers_cpu_seconds()
        if first.pass_through(0.1 * period):
            return False
        if permits.handlers_cpu_seconds() - used < 0.02 * period:
            break
    return not first.is_granted
