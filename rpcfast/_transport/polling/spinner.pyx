"""Polls the doorbell and the socket's descriptor in place of sleeping, for as long as that pays.

A poller yields its core between looks, so that the worker it waits for can run there. Beside
someone's real work a yield costs a whole time slice. After one such yield, and always under a CPU
quota, it is *calm*: it polls only for frames that come by ring, briefly, and without yielding.

Threads call in without the GIL, and may overlap. A lost update can only misjudge one poll.
"""

cimport cython

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport PENDING
from rpcfast._transport.polling.system cimport is_readable, sched_yield
from rpcfast._transport.tuning cimport (
    BRIEF_POLL_TIME,
    CROWDED_TIME,
    CROWDED_TIME_ON_ONE_CORE,
    HOT_POLL_TIME,
    LONGEST_CALM_TIME,
    POLL_CREDIT,
    POLL_RETRY,
    POLL_TIME,
    SWITCH_TIME,
)
from rpcfast._wire.atomics cimport load, pause

import os


@cython.final
cdef class Spinner:
    def __init__(self, int signal_fd, Doorbell doorbell not None, bint is_enabled, bint has_quota):
        self.signal_fd, self.doorbell = signal_fd, doorbell
        self.is_enabled, self.has_quota = is_enabled, has_quota
        self.crowded_time = CROWDED_TIME_ON_ONE_CORE if os.cpu_count() == 1 else CROWDED_TIME
        self.placement = Placement()
        self.patience[0] = self.patience[1] = Patience(POLL_CREDIT, 0)

    cdef bint may_spin(self, Token token, double time, bint by_ring) noexcept:
        """`time` is any recent one. `by_ring` is how frames have come of late."""
        cdef Patience* patience = &self.patience[token & 1]
        if not self.is_enabled:
            return False
        if not by_ring and (self.has_quota or (time < self.calm_until and now() < self.calm_until)):
            return False
        if patience.credit > 0:
            return True
        patience.skipped += 1
        return patience.skipped % POLL_RETRY == 0

    cdef int spin(self, Token* driver, Token token, int* state, bint by_ring) noexcept nogil:
        """Poll for a frame, a new driver or a future's end."""
        cdef Patience* patience = &self.patience[token & 1]
        cdef double before, after = now()
        cdef bint is_calm = self.has_quota or after < self.calm_until
        cdef double until = after + (BRIEF_POLL_TIME if is_calm else POLL_TIME) / 1e6
        cdef int outcome = TIMED_OUT
        if not by_ring:
            self.placement.note_poll(after, token & 1 == POOL_THREAD)
        while outcome == TIMED_OUT and after < until:
            if is_calm or (by_ring and not self.shares_core):
                if rings_soon(self.doorbell, after + HOT_POLL_TIME / 1e6):
                    outcome = WOKEN
                    break
                after = now()
            if not is_calm:
                before = after
                sched_yield()
                after = now()
                self.shares_core = after - before > SWITCH_TIME / 1e6
                if after - before > self.crowded_time / 1e6:
                    calm_down(self, after)
            if self.doorbell.has_rung():
                outcome = WOKEN
            elif is_readable(self.signal_fd):
                outcome = SOCKET_READABLE
            elif load(driver) != token or (state != NULL and load(state) != PENDING):
                return WOKEN
        patience.credit = max(0, patience.credit - 1) if outcome == TIMED_OUT else POLL_CREDIT
        return outcome


cdef inline bint rings_soon(Doorbell doorbell, double until) noexcept nogil:
    cdef int _i
    while True:
        for _i in range(16):  # a look costs less than reading the clock
            if doorbell.has_rung():
                return True
            pause()
        if now() > until:
            return False


cdef void calm_down(Spinner spinner, double time) noexcept nogil:
    """For twice as long as the last time, if the host was busy again at once."""
    if time - spinner.calm_until > 0.05:
        spinner.calm_seconds = 0.001
    spinner.calm_seconds = min(LONGEST_CALM_TIME / 1e6, spinner.calm_seconds * 2)
    spinner.calm_until = time + spinner.calm_seconds
